"""Quantized files: ``container`` reads and writes bytes, ``reader`` finds the layers in them, and ``load``,
``save`` and ``convert`` move them to and from models.
"""
