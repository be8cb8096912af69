"""diffusers' ``fuse_qkv_projections`` stacks layers into new float ones. Give those the stacked codes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import reporting
from qinductor.layouts.weight import QuantizedWeight

Hold = Callable[[nn.Module, QuantizedWeight, torch.dtype], None]


@cache
def extend_classes(hold: Hold, imported: int) -> None:
    """Once more whenever modules have been ``imported``, since each model may have a class of its own."""
    for kind in _descendants(nn.Module):
        fuse = getattr(kind, "fuse_projections", None)
        if fuse is not None and not hasattr(fuse, "keeps_codes"):
            kind.fuse_projections = _keeping_codes(fuse, hold)


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _keeping_codes(fuse: Callable[..., Any], hold: Hold) -> Callable[..., Any]:
    @wraps(fuse)
    def fuse_projections(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # An adapter's layer gives the weight of the one that it wraps.
        before = [getattr(layer, "base_layer", layer) for layer in module.children()]
        result = fuse(module, *args, **kwargs)
        if any(map(_is_quantized, before)):
            for name, layer in module.named_children():
                if isinstance(layer, nn.Linear) and layer not in before and not _is_quantized(layer):
                    _requantize(name, layer, before, hold)
        return result

    fuse_projections.keeps_codes = True  # type: ignore[attr-defined]
    return fuse_projections


def _is_quantized(layer: nn.Module | None) -> bool:
    return hasattr(layer, "weight_tie")


def _requantize(name: str, fused: nn.Linear, siblings: Sequence[Any], hold: Hold) -> None:
    sources = _sources(fused.weight, siblings)
    weights = [layer.stored_weight for layer in sources if _is_quantized(layer)]
    if not weights:
        return
    stacked = _stacked(weights) if len(weights) == len(sources) else None
    if stacked is None:
        reporting.warn_now(f"{name} is in float, since the layers that it joins are not quantized alike")
    else:
        hold(fused, stacked, fused.weight.dtype)


def _sources(rows: Tensor, siblings: Sequence[Any]) -> list[Any]:
    """The layers whose weights these rows are, found by their values. None stands for rows of no layer."""
    if not len(rows):
        return []
    for sibling in siblings:
        if isinstance(sibling, nn.Linear) and torch.equal(
            sibling.weight.to(rows), rows[: sibling.out_features]
        ):
            return [sibling, *_sources(rows[sibling.out_features :], siblings)]
    return [None]


def _stacked(weights: Sequence[QuantizedWeight]) -> QuantizedWeight | None:
    first = weights[0]
    is_whole = not any(weight.shape[0] % first.layout.rows_together for weight in weights)
    if not (is_whole and all(first.stacks_with(weight, but_for=["input_scale"]) for weight in weights)):
        return None
    with torch.inference_mode(False):
        stacked = QuantizedWeight.stacked(weights)
        if "input_scale" in first.parts:
            stacked.parts["input_scale"].copy_(max(weight.parts["input_scale"] for weight in weights))
    scales = stacked.parts["scales"]
    # Every row has a scale anyway, so weights with one scale each need no rounding to be joined.
    per_tensor = first.layout.per_tensor and bool((scales == scales[0]).all())
    return replace(stacked, layout=replace(first.layout, per_tensor=per_tensor))
