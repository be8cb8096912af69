"""Layouts: how a quantized weight is stored. The name of a registered layout is a scheme."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from qinductor.layouts import blocks, float8, gguf, int8, mxfp4, mxfp8, nvfp4, sdnq, w4a4, w4a8
from qinductor.layouts.base import Layout
from qinductor.layouts.serialized import UnsupportedLayout

__all__ = ["Layout", "UnsupportedLayout", "described", "named", "names", "register_layout"]

_registry: dict[str, Layout] = {}
_FROM_FILES = {sdnq.PREFIX: sdnq.Sdnq, gguf.PREFIX: gguf.Gguf}


def register_layout(layout: Layout) -> Layout:
    """Make the layout's name a ``scheme``. Returns the layout."""
    if not isinstance(layout, Layout):
        raise TypeError(f"qinductor: register_layout takes a qinductor.Layout, not {layout!r}")
    name = layout.name
    is_reserved = name in ("auto", "none") or name.startswith(tuple(_FROM_FILES))
    if is_reserved or not (name.isidentifier() and name.islower()):
        raise ValueError(f"qinductor: {name!r} cannot name a layout. Use a new word in lower case.")
    if layout.rotation not in (1, 4, 16, 64, 256):
        raise ValueError(f"qinductor: the rotation of {name!r} must be 1, 4, 16, 64 or 256")
    if _registry.setdefault(name, layout) != layout:
        raise ValueError(f"qinductor: another layout is already named {name!r}")
    return layout


def names() -> tuple[str, ...]:
    return tuple(_registry)


def named(name: str) -> Layout:
    return _registry[name]


def described(values: Mapping[str, Any]) -> Layout:
    """The layout with these fields. They say how to decode a weight, so it need not be registered."""
    name = str(values["name"])
    unregistered = next((kind for prefix, kind in _FROM_FILES.items() if name.startswith(prefix)), Layout)
    kind = type(_registry[name]) if name in _registry else unregistered
    return kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})


for _layout in (
    *(float8.FP8, blocks.FP8_BLOCK, int8.INT8, float8.E4M3, float8.E5M2, int8.TENSORWISE, int8.PER_TENSOR),
    *(mxfp8.MXFP8, mxfp4.MXFP4, nvfp4.NVFP4, w4a4.CONVROT_W4A4, w4a8.ASYM_W4A8, w4a8.W6A8),
):
    register_layout(_layout)
