# A narrow ResNet-12 that learns Omniglot on two CPU cores. These settings are ours, not a paper's.
format_version: 1
backbone: resnet12
backbone_options: {widths: [16, 32, 64, 128]}
head: gemd_t:dim=32,reduction=conv_bn
# GEMD-T takes a fixed number of steps at a fixed rate. On short descriptors it stops early, and then favours the
# classes with more shots.
reduction_gain: 7
image_size: 32
preprocessing: {resize: crop, crop_fraction: 1.0, mean: [0.92, 0.92, 0.92], std: [0.2, 0.2, 0.2]}

augmentation: affine
symmetries: 4
standardise: true  # without it, a softmax over 3,532 classes is slow to start learning
dropout: 0.1
label_smoothing: 0.1
epochs: 30
lr: 0.1
schedule: linear
warmup: 0.04
nesterov: true
weight_decay: 8.0e-4

generations: 1
validations: 1
validation_episodes: 300
validation_sampler: official

distill:
  student: teacher  # a fresh student would need the teacher's whole budget again
  epochs: 6
  lr: 0.02
  distill_temperature: 2

metatrain:
  head: gemd_m:refine_steps=0,scale=0.02  # distances grow with the square of reduction_gain
  sampler: official
  shots: 1
  queries: 2
  freeze_batchnorm: true  # an episode holds one alphabet, whose statistics are not the dataset's
  steps: 400
  lr: 1.0e-3
  validation_episodes: 100
