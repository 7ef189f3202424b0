# STL DeepBDC on miniImageNet.
extends: _small-benchmarks
head: deepbdc_stl:dim=128
nesterov: true
temperature_lr: 1.0e-3
epochs: 170
milestones: [100, 150]
generations: 3
teacher_mode: train
