# GEMD-T on CUB: GEMD, table 7b.
extends: _cub
head: gemd_t:dim=192
reduction: conv_bn
epochs: 400
milestones: [300, 350]
generations: 1
