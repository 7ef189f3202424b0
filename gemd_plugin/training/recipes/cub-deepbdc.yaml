# Meta DeepBDC on CUB. Run gemd pretrain, then gemd metatrain.
extends: _cub
head: deepbdc:dim=256
dropout: 0.6
nesterov: true
temperature_lr: 0.05
epochs: 400

metatrain:
  lr: 1.0e-3
  epochs: 60
  milestones: [40]
  temperature_lr: null
