# Single-domain learning, on ImageNet's 712 training classes.
extends: _meta-dataset
steps: 600000
lr: 0.05
milestones: [350000, 500000]
