"""Quantized files: ``container`` reads and writes bytes, ``reader`` finds the layers in them with the
help of the ``formats``, and ``load``, ``save`` and ``convert`` move them to and from models.
"""
