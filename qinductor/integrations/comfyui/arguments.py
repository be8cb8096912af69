"""Hand ComfyUI's blocks their arguments in a form that gives each kind of block one graph."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor

OVERRIDE = "optimized_attention_override"
_SEGMENTS = ([int, int, int], [int, int, Tensor])


def torchs_attention(_: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A value for ``OVERRIDE``."""
    from comfy.ldm.modules.attention import attention_pytorch

    return attention_pytorch(*args, **kwargs)


def with_dynamic_index() -> AbstractContextManager[None]:
    """Blocks pass their number on to patches, even where there are none."""
    config: Any = torch.compiler.config
    sources = config.dynamic_sources, "L['transformer_options']['block_index']"
    return config.patch(dynamic_sources=",".join(filter(None, sources)))


def made_alike(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if args and type(x := args[0]) is Tensor and x.dim() in (2, 3):
        # A first block may get its tokens transposed, as a convolution left them.
        args = x.contiguous(), *(_as_one_segment(arg, x) for arg in args[1:])
    return args, _without_place(kwargs)


class _Outbox:
    stored: Tensor | None = None

    def put(self, _: int, tensor: Tensor) -> None:
        self.stored = tensor


@contextmanager
def storing_later(argument: Any) -> Iterator[Any]:
    """Qwen-Image 2.1 hands each block an attention that puts its keys in a cache, under the block's number.

    In its place comes one that knows no number, and the cache gets the keys after the call.
    """
    is_closure = type(argument) is FunctionType and argument.__closure__
    cells = dict(zip(argument.__code__.co_freevars, argument.__closure__, strict=True)) if is_closure else {}
    if not {"cache", "block_index"} <= cells.keys():
        yield argument
        return
    cache, index, outbox = cells["cache"].cell_contents, cells["block_index"].cell_contents, _Outbox()
    cells |= {"cache": CellType(None if cache is None else outbox), "block_index": CellType(0)}
    yield FunctionType(
        argument.__code__, argument.__globals__, None, argument.__defaults__, (*cells.values(),)
    )
    if outbox.stored is not None:
        cache.put(index, outbox.stored)


def _as_one_segment(argument: Any, x: Tensor) -> Any:
    """MiniMax H3 modulates each ``(start, stop, row)`` of its tokens in turn. Each token may have a row.

    As one segment that is a lookup, which fuses, and no prompt's number of segments needs a new graph.
    """
    is_list = type(argument) is list and argument and x.dim() == 2
    if not is_list or not all(type(each) is tuple and [*map(type, each)] in _SEGMENTS for each in argument):
        return argument
    starts, stops, _ = zip(*argument, strict=True)
    covers = starts == (0, *stops[:-1]) and stops[-1] == len(x)
    if not covers:
        return argument
    rows = (
        row if isinstance(row, Tensor) else torch.full((stop - start,), row, device=x.device)
        for start, stop, row in argument
    )
    return [(None, None, torch.cat([*rows]))]


def _without_place(kwargs: dict[str, Any]) -> dict[str, Any]:
    """A UNet's block looks its own place up among the patches, which would give each place a graph."""
    given = kwargs.get("transformer_options") or {}
    is_patched = any(map(given.get, ("patches", "patches_replace")))
    if "block" not in given or is_patched or given.get(OVERRIDE) not in (None, torchs_attention):
        return kwargs
    return kwargs | {"transformer_options": given | {"block": None, "block_index": 0}}
