# GEMD-M on Meta-Dataset.
extends: _meta-dataset-sdl
head: gemd_m:dim=128

# Optional, and ours: the paper does not meta-train on Meta-Dataset.
metatrain:
  head: gemd_m:dim=128,refine_steps=0
  sampler: official
  steps: 20000
  lr: 1.0e-4
  schedule: cosine
  validations: 10
