"""The Triton kernels, as Inductor templates.

A ``.py.jinja`` file is a kernel's frame: locate, load, compute, store. ``splice`` writes a recipe's steps
into it, ``device/`` holds the functions that those steps call, and ``gemm``, ``conv``, ``attention``
and ``rows`` list the tiles worth timing.
"""
