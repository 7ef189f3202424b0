# STL DeepBDC on Meta-Dataset. Neither paper trains it there, so it takes GEMD's schedule.
extends: _meta-dataset-mdl
head: deepbdc_stl:dim=128
temperature_lr: 1.0e-3
