"""Passes that turn linear layers and convolutions into fused ops on quantized operands."""
