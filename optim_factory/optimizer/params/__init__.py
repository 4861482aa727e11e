"""The table of parameters, and the parameter groups."""
