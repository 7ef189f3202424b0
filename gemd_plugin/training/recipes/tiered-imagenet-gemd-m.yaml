# GEMD-M on tieredImageNet: GEMD, table 7b. Run gemd pretrain, then gemd metatrain.
extends: _small-benchmarks
head: gemd_m:dim=128,refine_steps=0
epochs: 100
milestones: [40, 70]

metatrain:
  lr: 5.0e-5
  epochs: 100
  milestones: [70]
