defaults:
  - optimizer: muon
  - scheduler: cosine
  - _self_

model:
  _target_: toy.Regressor
  width: 32
lr: 0.05
seed: 42
epochs: 4
batch_size: 16
out: out/with_hydra
resume: null

hydra:
  run:
    dir: ${out}
