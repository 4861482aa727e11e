"""Reads the flags of the training command in a launch script, without running it."""
