"""The gradient norm, the loss scale, and the decision to clip or skip a step."""
