"""Passes that move the work around a layer into its fused ops, or hand those to registered ops."""
