"""The ops that passes emit, each with one PyTorch definition.

``steps`` are small pieces of math, a ``recipe`` nests them, and the ``carriers`` are the ``torch.library``
ops that run a recipe in one pass over memory.
"""
