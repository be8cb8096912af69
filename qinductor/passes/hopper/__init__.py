"""Move work into the epilogue of the CUDA GEMM, where it runs beside the next tile's products.

No other kernel takes these recipes, and they round in their own way. So the device, the shapes and the
options decide on them, and never a clock.
"""
