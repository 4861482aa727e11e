# Pre-training from scratch: the fewest steps found for the demo's model. See docs/training.md.
# The learning rates suit that tiny model and a run of a few hundred updates, so tune them for yours.
optimizer:
  optimizer_type: normuon # Muon, with the updates of a matrix's outputs evened out.
  learning_rate: 0.032
  momentum: 0.8
  betas: [0.8, 0.95]
  weight_decay: 0.2
  cautious_weight_decay: true # Spares some weights in each update, hence twice the usual value.
  no_decay_1d: true
  splits:
    - {match: .*qkv, parts: 3}
  lr_groups:
    # The output layer and the norms want less than the matrices and the embeddings.
    - {name: head, roles: [head], lr: 0.008}
    - {name: vector, roles: [vector], lr: 0.008}
    # So do the matrices that write to the residual stream.
    - {name: outs, match: '.*\.(out|down)\.', lr_scale: 0.5}
scheduler:
  scheduler_type: linear
  warmup_ratio: 0.02
