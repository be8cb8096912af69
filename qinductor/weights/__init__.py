"""Quantized copies of a model's weights, made once and made again whenever a weight changes."""
