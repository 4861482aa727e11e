"""What is guessed about a model: its blocks, heads, experts and fused weights."""
