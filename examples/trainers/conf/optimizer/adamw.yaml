optimizer_type: adamw
learning_rate: ${lr}
max_grad_norm: 8.0
weight_decay: 0.01
