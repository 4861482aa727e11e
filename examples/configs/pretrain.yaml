# Pre-training from scratch: the fewest steps found for the demo's model. See docs/benchmarks.md.
# The learning rates suit that tiny model and a run of a few hundred updates, so tune them for yours.
optimizer:
  optimizer_type: normuon # Muon, with the updates of a matrix's outputs evened out.
  learning_rate: 0.032
  momentum: 0.8
  betas: [0.8, 0.95]
  weight_decay: 0.2
  cautious_weight_decay: true # Spares some weights in each update, hence twice the usual value.
  adamw_weight_decay: 0.05
  no_decay_1d: true
  splits:
    - {match: .*qkv, parts: 3}
  lr_groups:
    # The output layer and the norms want a lower learning rate, and the positions a higher one.
    - {name: head, roles: [head], lr: 0.008}
    - {name: vector, roles: [vector], lr: 0.016}
    - {name: positions, match: positions, lr_scale: 1.7}
    # The MLP wants more than the attention, and what writes to the residual stream wants half.
    - {name: attention_out, match: '.*\.out\.', lr_scale: 0.5}
    - {name: mlp_up, match: '.*\.up\.', lr_scale: 1.4}
    - {name: mlp_down, match: '.*\.down\.', lr_scale: 0.7}
scheduler:
  scheduler_type: linear
  warmup_ratio: 0.01
