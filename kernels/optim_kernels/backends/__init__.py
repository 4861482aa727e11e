"""One back end for each kind of device, and the code that they share."""
