scheduler_type: cosine
num_warmup_steps: 3
