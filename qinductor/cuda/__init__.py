"""Kernels that are not Triton's: our own for each architecture, compiled by NVRTC, and cuDNN's."""
