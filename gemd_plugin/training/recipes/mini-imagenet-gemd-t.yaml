# GEMD-T on miniImageNet: GEMD, table 7b.
extends: _small-benchmarks
head: gemd_t:dim=192
reduction: conv_bn
epochs: 170
milestones: [100, 150]
generations: 1
