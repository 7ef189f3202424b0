# The leading heads of all-heads.yaml on a frozen DINOv2, beside a linear probe on its class token. The data, the
# episodes and the tuning are the same. DINOv2 needs a multiple of its 14 px patches, so the images have 126 px.
format_version: 1
data: [omniglot, mnist, quickdraw, cifar10, cifar100, cub40, dtd10]
backbone: facebook/dinov2-small
image_size: 126
images_per_class: 40
ways: 5
shots: [1, 5]
queries: 15
episodes: 200
tune_on: [cifar100, quickdraw, cub40]
tune_trials: 12
tune_episodes: 34 # of each of the three datasets

runs:
  - {name: gemd_multi, head: gemd_multi}
  - {name: linear probe, head: "rfs:stages=token"}
  - {name: gemd_t, head: gemd_t}
  - {name: deepemd, head: deepemd}
  - {name: adm, head: adm}
