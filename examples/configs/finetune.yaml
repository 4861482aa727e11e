batch_size_per_gpu: 4
optimizer:
  optimizer_type: muon
  learning_rate: 3.0e-4
  weight_decay: 0.01
  no_decay_1d: true
scheduler:
  scheduler_type: cosine
  num_training_steps: 30
  warmup_ratio: 0.1
