# GEMD, section A.2.1: what the single-domain and multi-domain settings share.
format_version: 1
backbone: resnet18_meta_dataset
image_size: 84
augmentation: meta_dataset
batch_size: 64
dropout: 0.5
weight_decay: 1.0e-4
generations: 1
validations: 60  # the paper does not say how it validates
validation_episodes: 100
validation_sampler: official
