extends: _small-benchmarks
backbone: resnet18
image_size: 224
preprocessing:
  crop_fraction: 0.875
  interpolation: bilinear
  mean: [0.472, 0.453, 0.410]
  std: [0.277, 0.268, 0.285]
