"""Spike attention and the step cache over a run of steps. The graphs come from ``passes/attention``."""
