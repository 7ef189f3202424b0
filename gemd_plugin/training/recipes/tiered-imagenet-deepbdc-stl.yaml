# STL DeepBDC on tieredImageNet. c is the five-shot value; at one shot it is 0.05.
extends: _small-benchmarks
head: deepbdc_stl:dim=128,c=30
nesterov: true
temperature_lr: 1.0e-3
epochs: 90
milestones: [40, 70]
generations: 1
teacher_mode: train
