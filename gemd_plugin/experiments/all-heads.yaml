# Every head that needs no training, on a frozen ResNet-18, in the papers' protocol. Add --ways 10 --queries 5 for the
# harder one. All heads run the same episodes, and choose their options on validation classes with the same budget.
format_version: 1
data: [omniglot, mnist, quickdraw, cifar10, cifar100, cub40, dtd10]
backbone: resnet18.a1_in1k
image_size: 128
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
  - {name: gemd_t, head: gemd_t}
  - {name: gemd_m, head: gemd_m}
  - {name: deepemd, head: deepemd}
  - {name: deepbdc, head: deepbdc}
  - {name: deepbdc_stl, head: deepbdc_stl}
  - {name: adm, head: adm}
  - {name: covnet, head: covnet}
  - {name: frn, head: frn}
  - {name: dn4, head: dn4}
  - {name: protonet, head: protonet}
  - {name: rfs, head: rfs}
  - {name: matchingnet, head: matchingnet}
  - {name: meta_baseline, head: meta_baseline}
  - {name: baseline_pp, head: baseline_pp}
  - {name: metaoptnet, head: metaoptnet}

  # gemd_multi reads three stages of the backbone, and the other heads only the last. This shows what that is worth.
  - {name: gemd_multi on the last stage, head: "gemd_multi:stages=-1"}

  # gjsd takes seconds for an episode with all 512 channels. So it runs fewer episodes, and again with GEMD-M's 128.
  - {name: gjsd, head: gjsd, episodes: 20, tune_episodes: 4}
  - {name: gjsd with 128 channels, head: "gjsd:dim=128"}

  # These see all queries at once.
  - {name: transductive gemd_multi, head: "gemd_multi:transductive=true"}
  - {name: laplacianshot, head: laplacianshot}
  - {name: alpha_tim, head: alpha_tim}

  # The inductive form of both laplacianshot and alpha_tim. It has no option to tune.
  - {name: nearest mean of unit features, head: "alpha_tim:steps=0,centre=false,alpha=2,scale=15"}
