optimizer:
  optimizer_type: adamw
  learning_rate: 4.0e-3
