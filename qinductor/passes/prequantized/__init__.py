"""Quantization that the model already has, by its author's hand or from a library such as torchao or SDNQ.

``subclasses`` opens quantized tensor subclasses into plain ops. ``quantize`` then finds where floats become
codes, with the help of ``probe``, and ``gemm`` finds where codes are multiplied. None depends on a scheme.
"""
