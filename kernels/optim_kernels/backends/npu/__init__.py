"""The Ascend back end, on the operators of torch-npu. Written against its release 2.13.0."""
