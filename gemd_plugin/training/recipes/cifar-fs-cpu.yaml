# GEMD-T on CIFAR-FS, with a narrow ResNet-12 that suits a CPU. These settings are ours, not a paper's.
format_version: 1
backbone: resnet12
backbone_options: {widths: [16, 32, 64, 128]}
head: gemd_t:dim=64
reduction: conv_bn
image_size: 32
preprocessing: {resize: crop, crop_fraction: 1.0}

augmentation: shift
dropout: 0
label_smoothing: 0.1
epochs: 12
lr: 0.1
schedule: linear
warmup: 0.1
nesterov: true

validations: 1
validation_episodes: 600
validation_shots: 1
