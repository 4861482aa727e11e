"""What every back end works on: updates, their operands, and the formats of stored tensors."""
