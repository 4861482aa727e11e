"""Saving and loading an optimizer. docs/checkpoints.md gives the format."""
