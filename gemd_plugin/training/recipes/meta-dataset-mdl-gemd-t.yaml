# GEMD-T on Meta-Dataset.
extends: _meta-dataset-mdl
head: gemd_t:dim=192
reduction: conv_bn
