# STL DeepBDC on CUB.
extends: _cub
head: deepbdc_stl:dim=128,c=20
nesterov: true
temperature_lr: 1.0e-3
epochs: 220
milestones: [120, 170]
generations: 1
teacher_mode: train
