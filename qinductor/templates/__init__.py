"""The Triton kernels, as Inductor templates.

A ``.py.jinja`` file is a kernel's frame: locate, load, compute, store. ``codegen`` writes a prologue or an
epilogue into it, ``device/`` holds the functions that those call, and ``gemm``, ``conv``, ``attention`` and
``rows`` list the tiles worth timing.
"""
