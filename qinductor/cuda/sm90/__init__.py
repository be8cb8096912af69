"""The CUDA kernels for Hopper. NVRTC compiles them at their first use, so they include no toolkit's header.

gemm.cu              the GEMM; gemm.py writes out its constants and its epilogue, and launch.py runs it
attention.cu         8-bit attention; attention.py writes out its constants and runs it
masked_attention.cu  exact attention under a mask of keys, with masked_attention.py likewise
softmax.cuh          what those two share
hopper.cuh           barriers, TMA and wgmma, whose instruction wgmma.py writes out
floats.cuh           the 8- and 16-bit floats, eight at a time
fragment.cuh         the values that an epilogue works on, and how it loads and stores them
prims.cuh            the device functions of ``ops/prims.py``
codes.cuh            FP8 straight from an epilogue, which requantize.cu completes
heads.cuh            attention's operands straight from an epilogue
"""
