"""The CUDA back end: Triton kernels, which compile when they are first checked on a device."""
