# Meta DeepBDC on Meta-Dataset. Neither paper trains it there, so it takes GEMD's schedule.
extends: _meta-dataset-sdl
head: deepbdc:dim=256
temperature_lr: 1.0e-3

# Optional, and ours: the paper does not meta-train on Meta-Dataset.
metatrain:
  sampler: official
  steps: 20000
  lr: 1.0e-4
  temperature_lr: null
  schedule: cosine
  validations: 10
