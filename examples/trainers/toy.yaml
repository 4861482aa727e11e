num_epoch: 4
batch_size_per_gpu: 8
gradient_accumulation_steps: 2
optimizer:
  optimizer_type: muon
  learning_rate: 0.05
  max_grad_norm: 8.0
scheduler:
  scheduler_type: cosine # No num_training_steps: each trainer knows the length of its run.
  num_warmup_steps: 3
