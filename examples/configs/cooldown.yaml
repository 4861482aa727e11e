# Goes on top of the config of a run at a constant learning rate: load its checkpoint of update 8,000 or
# earlier, and this branch decays to zero over the last 2,000 updates.
scheduler:
  scheduler_type: warmup_stable_decay
  num_training_steps: 10000
  decay_ratio: 0.2
  decay_shape: 1-sqrt
