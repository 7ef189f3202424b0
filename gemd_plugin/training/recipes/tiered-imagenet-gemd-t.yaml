# GEMD-T on tieredImageNet: GEMD, table 7b.
extends: _small-benchmarks
head: gemd_t:dim=192
reduction: conv_bn
epochs: 100
milestones: [40, 70]
generations: 1
