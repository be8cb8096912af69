"""Modules that hold a quantized weight in place of a float one, as ``quantize_`` and ``load_`` leave them."""
