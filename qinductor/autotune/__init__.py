"""Timing that Inductor's autotuner cannot do: of registered ops, and of tiles for ``qinductor tune``."""
