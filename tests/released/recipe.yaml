format_version: 1
backbone: resnet12
backbone_options: {widths: [4, 8]}
image_size: 16
head: gemd_t:dim=4,reduction=conv_bn
reduction_gain: 3
augmentation: affine
batch_size: 6
steps: 4
lr: 1e-2
validations: 2
validation_episodes: 2
validation_ways: 3
validation_shots: 2
validation_queries: 2
