# Meta DeepBDC on miniImageNet. Run gemd pretrain, then gemd metatrain.
extends: _small-benchmarks
head: deepbdc:dim=None
dropout: 0.8
nesterov: true
temperature_lr: 1.0e-3
epochs: 170
milestones: [100, 150]

metatrain:
  lr: 1.0e-4
  epochs: 100
  milestones: [40, 80]
  temperature_lr: null
