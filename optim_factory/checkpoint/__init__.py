"""Saving and loading an optimizer. docs/reference/checkpoints.md gives the format."""
