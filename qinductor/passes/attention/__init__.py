"""Passes for FP8, sparse and cached attention."""
