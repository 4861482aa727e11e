"""Other packages' optimizers, with our groups, clipping and checkpoint record."""
