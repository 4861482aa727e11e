"""The state tensors: allocation, precision, 8-bit state and the weight average."""
