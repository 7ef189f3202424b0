# Meta DeepBDC on tieredImageNet. Run gemd pretrain, then gemd metatrain.
extends: _small-benchmarks
head: deepbdc:dim=256
dropout: 0.6
nesterov: true
temperature_lr: 1.0e-3
weight_decay: 1.0e-4
epochs: 100
milestones: [40, 70]

metatrain:
  lr: 5.0e-5
  epochs: 100
  milestones: [70]
  temperature_lr: null
  weight_decay: 5.0e-4
