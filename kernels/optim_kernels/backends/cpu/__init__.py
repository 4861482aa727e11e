"""The native CPU back end: vectorized C, built with the package and loaded through ctypes."""
