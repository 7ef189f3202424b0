# The GEMD paper's Table 1: training on ImageNet alone, with a frozen backbone in each episode.
format_version: 1
published: gemd-sdl
data:
  - records/ilsvrc_2012
  - records/omniglot
  - records/aircraft
  - records/cu_birds
  - records/dtd
  - records/quickdraw
  - records/fungi
  - records/vgg_flower
  - records/traffic_sign
  - records/mscoco
  - records/mnist
  - records/cifar10
  - records/cifar100
episodes: 600

runs:
  - name: RFS
    head: rfs
    checkpoint: runs/sdl-rfs
    train: gemd pretrain records/ilsvrc_2012 --recipe meta-dataset-sdl-gemd-m --head rfs --out runs/sdl-rfs
  - name: ADM
    head: adm
    checkpoint: runs/sdl-adm
    train: gemd pretrain records/ilsvrc_2012 --recipe meta-dataset-sdl-gemd-m --head adm:dim=512 --out runs/sdl-adm
  - name: DeepEMD
    head: deepemd
    checkpoint: runs/sdl-deepemd
    train: gemd pretrain records/ilsvrc_2012 --recipe meta-dataset-sdl-gemd-m --head deepemd --out runs/sdl-deepemd
  - name: GEMD-M
    head: gemd_m
    checkpoint: runs/sdl-gemd-m
    train: gemd pretrain records/ilsvrc_2012 --recipe meta-dataset-sdl-gemd-m --out runs/sdl-gemd-m
  - name: GEMD-T
    head: gemd_t
    checkpoint: runs/sdl-gemd-t
    train: gemd pretrain records/ilsvrc_2012 --recipe meta-dataset-sdl-gemd-t --out runs/sdl-gemd-t
