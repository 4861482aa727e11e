"""The one optimizer class: parameters, state, clipping, matrix work and checkpoints."""
