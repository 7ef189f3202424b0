# GEMD-M on miniImageNet: GEMD, table 7b. Run gemd pretrain, then gemd metatrain.
extends: _small-benchmarks
head: gemd_m:dim=128,refine_steps=0
epochs: 170
milestones: [100, 150]

metatrain:
  lr: 1.0e-4
  epochs: 100
  milestones: [40, 80]
