"""The CUDA kernels for Hopper. NVRTC compiles them at their first use, so they include no toolkit's header.

gemm.cu       the GEMM; gemm.py writes out its constants and its epilogue, and launch.py runs it
attention.cu  FP8 attention; attention.py writes out its constants and runs it
hopper.cuh    barriers, TMA and wgmma, whose instruction wgmma.py writes out
fragment.cuh  the values that an epilogue works on, and how it loads and stores them
prims.cuh     the device functions of ``ops/prims.py``
low_rank.cuh  that of an unfused LoRA's term, on the tensor cores
codes.cuh     FP8 straight from an epilogue, which requantize.cu completes
heads.cuh     attention's operands straight from an epilogue
"""
