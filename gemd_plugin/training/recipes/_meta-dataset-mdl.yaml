# Multi-domain learning, on the eight training domains: 448 ImageNet images and 64 of each of the others a step.
extends: _meta-dataset
batch_weights: {ilsvrc_2012: 7}
steps: 248000
lr: 0.35
schedule: cosine
