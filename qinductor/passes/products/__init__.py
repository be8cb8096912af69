"""Move work that mixes a product's columns into its GEMM, so that less is written and read back.

No library GEMM takes these recipes, and they round in their own way. So the device, the shapes and the
options decide on them, and never a clock.
"""
