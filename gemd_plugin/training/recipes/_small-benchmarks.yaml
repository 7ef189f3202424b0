# What GEMD (section A.5.3) and DeepBDC share on miniImageNet, tieredImageNet and CUB.
format_version: 1
backbone: resnet12
image_size: 84
augmentation: resized_crop
batch_size: 64
lr: 0.05
weight_decay: 5.0e-4
validations: 20
validation_episodes: 600
validation_sampler: fixed
validation_ways: 5
validation_queries: 15

# Five shots. For the one-shot model, add --shots 1 --episodes-per-epoch 1000.
metatrain:
  sampler: fixed
  ways: 5
  shots: 5
  queries: 16
  episodes_per_epoch: 600
