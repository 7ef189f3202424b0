# The GEMD paper's Table 2: training on eight datasets, with the second convolutions fine-tuned in each episode.
format_version: 1
published: gemd-mdl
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
finetune: second_conv

runs:
  - name: RFS
    head: rfs
    checkpoint: runs/mdl-rfs
    train: gemd pretrain records/{ilsvrc_2012,omniglot,aircraft,cu_birds,dtd,quickdraw,fungi,vgg_flower} --recipe meta-dataset-mdl-gemd-m --head rfs --out runs/mdl-rfs
  - name: ADM
    head: adm
    checkpoint: runs/mdl-adm
    train: gemd pretrain records/{ilsvrc_2012,omniglot,aircraft,cu_birds,dtd,quickdraw,fungi,vgg_flower} --recipe meta-dataset-mdl-gemd-m --head adm:dim=512 --out runs/mdl-adm
  - name: DeepEMD
    head: deepemd
    checkpoint: runs/mdl-deepemd
    train: gemd pretrain records/{ilsvrc_2012,omniglot,aircraft,cu_birds,dtd,quickdraw,fungi,vgg_flower} --recipe meta-dataset-mdl-gemd-m --head deepemd --out runs/mdl-deepemd
  - name: GEMD-M
    head: gemd_m
    checkpoint: runs/mdl-gemd-m
    train: gemd pretrain records/{ilsvrc_2012,omniglot,aircraft,cu_birds,dtd,quickdraw,fungi,vgg_flower} --recipe meta-dataset-mdl-gemd-m --out runs/mdl-gemd-m
  - name: GEMD-T
    head: gemd_t
    checkpoint: runs/mdl-gemd-t
    train: gemd pretrain records/{ilsvrc_2012,omniglot,aircraft,cu_birds,dtd,quickdraw,fungi,vgg_flower} --recipe meta-dataset-mdl-gemd-t --out runs/mdl-gemd-t
