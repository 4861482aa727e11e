# A vision-language-action fine-tune. The new action head learns first, and the vision tower waits
# until the head's gradients mean something.
optimizer:
  optimizer_type: adamw
  learning_rate: 5.0e-5
  weight_decay: 0.01
  no_decay_1d: true
  weight_average: {decay: 0.999} # Deploy the average.
  lr_groups:
    - name: vision
      match: '.*visual\.'
      lr_scale: 0.1
      start_step: 1000
      scheduler: {scheduler_type: cosine, num_warmup_steps: 200}
    - name: action
      match: '.*action_head\.'
      lr: 5.0e-4
      scheduler: {scheduler_type: warmup_stable_decay, num_warmup_steps: 50, decay_ratio: 0.2}
scheduler:
  scheduler_type: cosine
  num_warmup_steps: 500
  num_training_steps: 10000
