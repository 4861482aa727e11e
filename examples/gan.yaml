# Two networks in one file. `optim-factory check examples/gan.yaml` checks both sections.
steps: 1000
batch_size: 128
learning_rate: 2e-3

generator:
  width: 64 # The script reads this key. optim-factory passes over it.
  optimizer:
    optimizer_type: adamw
    learning_rate: ${learning_rate}
    betas: [0.5, 0.99]
    weight_decay: 0
  scheduler:
    scheduler_type: linear
    num_training_steps: ${steps}

discriminator:
  width: 64
  optimizer:
    optimizer_type: muon
    learning_rate: 1e-2
    momentum: 0.5
    betas: ${generator.optimizer.betas}
  scheduler: ${generator.scheduler}
