"""One step pipeline, and one small file for each update rule."""
