"""The ops that passes emit, each with one PyTorch definition.

``prims`` are small pieces of math, a ``recipe`` nests them into a prologue or an epilogue, ``codes`` says how
values are quantized, and ``fused`` has the ``torch.library`` ops that run a recipe in one pass over memory.

The names in ``__all__`` are public. They come from ``qinductor.functional``, a front end that is built on
this package, and so are looked up at their first use.
"""

import importlib
from typing import Any

__all__ = ["act_mul_and_fp8_group_quant", "act_mul_and_mxfp4_quant", "fused_silu_mul"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module("qinductor.functional"), name))
