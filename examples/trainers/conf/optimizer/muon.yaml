optimizer_type: muon
learning_rate: ${lr}
max_grad_norm: 8.0
