# What both runs of the demo share. adamw.yaml or muon.yaml is merged over it.
seed: 0
batch_size_per_gpu: 16
optimizer:
  weight_decay: 0.1
  betas: [0.9, 0.95]
  max_grad_norm: 1.0
  no_decay_1d: true
scheduler:
  scheduler_type: cosine
  num_training_steps: 800
  warmup_ratio: 0.05
