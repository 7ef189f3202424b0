# Adapts a pretrained backbone to your own classes. These settings are ours, not a paper's.
format_version: 1
backbone: resnet18.a1_in1k
pretrained: true
head: gemd_t
reduction: fixed  # so that training starts from the frozen model itself

augmentation: mild_crop
cosine_scale: 10
dropout: 0
batch_size: 32
steps: 100
optimizer: adamw
lr: 2.0e-4
weight_decay: 0
schedule: linear
warmup: 0.1
freeze_batchnorm: true

validations: 1
blends: [0.5]
validation_episodes: 200
validation_images: 20
validation_shots: 1

distill:
  student: teacher

metatrain:
  sampler: fixed
  shots: 1
  queries: 5
