# The papers' methods on one narrow backbone. benchmarks/rankings.py trains the checkpoints of one dataset and one seed,
# and runs this file in their folder. The linear heads choose their options on validation classes. The metric heads
# have chosen their settings of meta-training there instead. DeepEMD and GEMD-M also choose the rates of their
# structured layers, because the default rates suit only wide features.
format_version: 1
shots: [1, 5]
queries: 15
episodes: 600

runs:
  - {name: ProtoNet, head: protonet, shots: 1, checkpoint: protonet-1shot}
  - {name: ProtoNet, head: protonet, shots: 5, checkpoint: protonet-5shot}
  - {name: RFS, head: rfs, tune: true, checkpoint: rfs-distilled}
  - {name: Meta DeepBDC, head: deepbdc, shots: 1, checkpoint: deepbdc-1shot}
  - {name: Meta DeepBDC, head: deepbdc, shots: 5, checkpoint: deepbdc-5shot}
  - {name: STL DeepBDC, head: deepbdc_stl, tune: true, checkpoint: deepbdc-stl-distilled}
  - {name: DeepEMD, head: "deepemd:refine_steps=20,regularisation=0.03", tune: true, checkpoint: deepemd-1shot}
  - {name: GEMD-M, head: "gemd_m:refine_steps=5,normalise=false,iterations=10", tune: true, shots: 1, checkpoint: gemd-m-1shot}
  - {name: GEMD-M, head: "gemd_m:refine_steps=5,normalise=false,iterations=10", tune: true, shots: 5, checkpoint: gemd-m-5shot}
  - {name: GEMD-T, head: gemd_t, tune: true, checkpoint: gemd-t-distilled}

  # What distillation, meta-training and the structured layers each add.
  - {name: RFS without distillation, head: rfs, tune: true, checkpoint: rfs}
  - {name: STL DeepBDC without distillation, head: deepbdc_stl, tune: true, checkpoint: deepbdc-stl}
  - {name: GEMD-T without distillation, head: gemd_t, tune: true, checkpoint: gemd-t}
  - {name: ProtoNet without meta-training, head: protonet, checkpoint: rfs}
  - {name: Meta DeepBDC without meta-training, head: deepbdc, checkpoint: deepbdc-stl}
  - {name: DeepEMD without its structured layer, head: "deepemd:refine_steps=0", checkpoint: deepemd-1shot}
  - {name: DeepEMD without that layer or meta-training, head: "deepemd:refine_steps=0", checkpoint: rfs}
  - {name: GEMD-M without its structured layer, head: "gemd_m:refine_steps=0", shots: 1, checkpoint: gemd-m-1shot}
  - {name: GEMD-M without its structured layer, head: "gemd_m:refine_steps=0", shots: 5, checkpoint: gemd-m-5shot}
  - {name: GEMD-M without that layer or meta-training, head: "gemd_m:refine_steps=0", checkpoint: gemd-t}
  - {name: gemd_multi on GEMD-T's backbone, head: gemd_multi, tune: true, checkpoint: gemd-t-distilled}
