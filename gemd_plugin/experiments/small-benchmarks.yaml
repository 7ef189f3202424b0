# GEMD and DeepBDC on miniImageNet, tieredImageNet and CUB. A meta-trained head has one model for each number of shots.
format_version: 1
published: [gemd-small, deepbdc]
ways: 5
queries: 15
episodes: 10000

runs:
  - name: Meta DeepBDC
    head: deepbdc
    data: data/mini-imagenet
    shots: 1
    checkpoint: runs/mini-imagenet-deepbdc-1shot
    train: gemd pretrain data/mini-imagenet --recipe mini-imagenet-deepbdc --out runs/mini-imagenet-deepbdc &&
      gemd metatrain data/mini-imagenet --recipe mini-imagenet-deepbdc --checkpoint runs/mini-imagenet-deepbdc --out runs/mini-imagenet-deepbdc-1shot --shots 1 --episodes-per-epoch 1000
  - name: Meta DeepBDC
    head: deepbdc
    data: data/mini-imagenet
    shots: 5
    checkpoint: runs/mini-imagenet-deepbdc-5shot
    train: gemd pretrain data/mini-imagenet --recipe mini-imagenet-deepbdc --out runs/mini-imagenet-deepbdc &&
      gemd metatrain data/mini-imagenet --recipe mini-imagenet-deepbdc --checkpoint runs/mini-imagenet-deepbdc --out runs/mini-imagenet-deepbdc-5shot
  - name: Meta DeepBDC
    head: deepbdc
    data: data/tiered-imagenet
    shots: 1
    checkpoint: runs/tiered-imagenet-deepbdc-1shot
    train: gemd pretrain data/tiered-imagenet --recipe tiered-imagenet-deepbdc --out runs/tiered-imagenet-deepbdc &&
      gemd metatrain data/tiered-imagenet --recipe tiered-imagenet-deepbdc --checkpoint runs/tiered-imagenet-deepbdc --out runs/tiered-imagenet-deepbdc-1shot --shots 1 --episodes-per-epoch 1000
  - name: Meta DeepBDC
    head: deepbdc
    data: data/tiered-imagenet
    shots: 5
    checkpoint: runs/tiered-imagenet-deepbdc-5shot
    train: gemd pretrain data/tiered-imagenet --recipe tiered-imagenet-deepbdc --out runs/tiered-imagenet-deepbdc &&
      gemd metatrain data/tiered-imagenet --recipe tiered-imagenet-deepbdc --checkpoint runs/tiered-imagenet-deepbdc --out runs/tiered-imagenet-deepbdc-5shot
  - name: Meta DeepBDC
    head: deepbdc
    data: data/CUB_200_2011
    shots: 1
    checkpoint: runs/cub-deepbdc-1shot
    train: gemd pretrain data/CUB_200_2011 --recipe cub-deepbdc --out runs/cub-deepbdc &&
      gemd metatrain data/CUB_200_2011 --recipe cub-deepbdc --checkpoint runs/cub-deepbdc --out runs/cub-deepbdc-1shot --shots 1 --episodes-per-epoch 1000
  - name: Meta DeepBDC
    head: deepbdc
    data: data/CUB_200_2011
    shots: 5
    checkpoint: runs/cub-deepbdc-5shot
    train: gemd pretrain data/CUB_200_2011 --recipe cub-deepbdc --out runs/cub-deepbdc &&
      gemd metatrain data/CUB_200_2011 --recipe cub-deepbdc --checkpoint runs/cub-deepbdc --out runs/cub-deepbdc-5shot
  - name: STL DeepBDC
    head: deepbdc_stl
    data: data/mini-imagenet
    shots: [1, 5]
    checkpoint: runs/mini-imagenet-deepbdc-stl
    train: gemd pretrain data/mini-imagenet --recipe mini-imagenet-deepbdc-stl --out runs/mini-imagenet-deepbdc-stl
  - name: STL DeepBDC
    head: deepbdc_stl
    data: data/tiered-imagenet
    shots: [1, 5]
    checkpoint: runs/tiered-imagenet-deepbdc-stl
    train: gemd pretrain data/tiered-imagenet --recipe tiered-imagenet-deepbdc-stl --out runs/tiered-imagenet-deepbdc-stl
  - name: STL DeepBDC
    head: deepbdc_stl
    data: data/CUB_200_2011
    shots: [1, 5]
    checkpoint: runs/cub-deepbdc-stl
    train: gemd pretrain data/CUB_200_2011 --recipe cub-deepbdc-stl --out runs/cub-deepbdc-stl
  - name: GEMD-M
    head: gemd_m
    data: data/mini-imagenet
    shots: 1
    checkpoint: runs/mini-imagenet-gemd-m-1shot
    train: gemd pretrain data/mini-imagenet --recipe mini-imagenet-gemd-m --out runs/mini-imagenet-gemd-m &&
      gemd metatrain data/mini-imagenet --recipe mini-imagenet-gemd-m --checkpoint runs/mini-imagenet-gemd-m --out runs/mini-imagenet-gemd-m-1shot --shots 1 --episodes-per-epoch 1000
  - name: GEMD-M
    head: gemd_m
    data: data/mini-imagenet
    shots: 5
    checkpoint: runs/mini-imagenet-gemd-m-5shot
    train: gemd pretrain data/mini-imagenet --recipe mini-imagenet-gemd-m --out runs/mini-imagenet-gemd-m &&
      gemd metatrain data/mini-imagenet --recipe mini-imagenet-gemd-m --checkpoint runs/mini-imagenet-gemd-m --out runs/mini-imagenet-gemd-m-5shot
  - name: GEMD-M
    head: gemd_m
    data: data/tiered-imagenet
    shots: 1
    checkpoint: runs/tiered-imagenet-gemd-m-1shot
    train: gemd pretrain data/tiered-imagenet --recipe tiered-imagenet-gemd-m --out runs/tiered-imagenet-gemd-m &&
      gemd metatrain data/tiered-imagenet --recipe tiered-imagenet-gemd-m --checkpoint runs/tiered-imagenet-gemd-m --out runs/tiered-imagenet-gemd-m-1shot --shots 1 --episodes-per-epoch 1000
  - name: GEMD-M
    head: gemd_m
    data: data/tiered-imagenet
    shots: 5
    checkpoint: runs/tiered-imagenet-gemd-m-5shot
    train: gemd pretrain data/tiered-imagenet --recipe tiered-imagenet-gemd-m --out runs/tiered-imagenet-gemd-m &&
      gemd metatrain data/tiered-imagenet --recipe tiered-imagenet-gemd-m --checkpoint runs/tiered-imagenet-gemd-m --out runs/tiered-imagenet-gemd-m-5shot
  - name: GEMD-M
    head: gemd_m
    data: data/CUB_200_2011
    shots: 1
    checkpoint: runs/cub-gemd-m-1shot
    train: gemd pretrain data/CUB_200_2011 --recipe cub-gemd-m --out runs/cub-gemd-m &&
      gemd metatrain data/CUB_200_2011 --recipe cub-gemd-m --checkpoint runs/cub-gemd-m --out runs/cub-gemd-m-1shot --shots 1 --episodes-per-epoch 1000
  - name: GEMD-M
    head: gemd_m
    data: data/CUB_200_2011
    shots: 5
    checkpoint: runs/cub-gemd-m-5shot
    train: gemd pretrain data/CUB_200_2011 --recipe cub-gemd-m --out runs/cub-gemd-m &&
      gemd metatrain data/CUB_200_2011 --recipe cub-gemd-m --checkpoint runs/cub-gemd-m --out runs/cub-gemd-m-5shot
  - name: GEMD-T
    head: gemd_t
    data: data/mini-imagenet
    shots: [1, 5]
    checkpoint: runs/mini-imagenet-gemd-t
    train: gemd pretrain data/mini-imagenet --recipe mini-imagenet-gemd-t --out runs/mini-imagenet-gemd-t
  - name: GEMD-T
    head: gemd_t
    data: data/tiered-imagenet
    shots: [1, 5]
    checkpoint: runs/tiered-imagenet-gemd-t
    train: gemd pretrain data/tiered-imagenet --recipe tiered-imagenet-gemd-t --out runs/tiered-imagenet-gemd-t
  - name: GEMD-T
    head: gemd_t
    data: data/CUB_200_2011
    shots: [1, 5]
    checkpoint: runs/cub-gemd-t
    train: gemd pretrain data/CUB_200_2011 --recipe cub-gemd-t --out runs/cub-gemd-t
