"""The update of the weights: the elementwise, LAMB and matrix paths."""
