"""Triton device functions. They are read as text and appended to the kernels that call them.

A tile is a two-dimensional float32 tensor. A row too wide for one tile is a tuple of tiles, whose lanes
beyond the row's end hold zero; every primitive must keep them so.
"""
