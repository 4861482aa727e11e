from optim_factory.frameworks.dialects.hf import HuggingFace as HuggingFace
