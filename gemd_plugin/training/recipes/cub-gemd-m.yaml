# GEMD-M on CUB: GEMD, table 7b. Run gemd pretrain, then gemd metatrain.
extends: _cub
head: gemd_m:dim=128,refine_steps=0
epochs: 400
milestones: [300, 350]

metatrain:
  lr: 1.0e-3
  epochs: 60
  milestones: [40]
