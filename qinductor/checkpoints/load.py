"""``load_``: first match every name and check every shape, then move one tensor at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import inplace, reporting
from qinductor.checkpoints import flux, matching
from qinductor.checkpoints.matching import Match
from qinductor.checkpoints.reader import Checkpoint
from qinductor.layouts import Unfit
from qinductor.layouts.weight import QuantizedWeight, Value, rows_of, with_halves_swapped
from qinductor.modules import holder, offloading
from qinductor.modules.slots import Slot, slots_of
from qinductor.options import parse_globs

_OWN_OPTIONS = ("device", "dtype", "prefix", "ignore", "recalculate_input_scales")


def load_(
    model: inplace.Model,
    path: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    prefix: str | None = None,
    ignore: str | Sequence[str] = (),
    recalculate_input_scales: bool = False,
    **options: Any,
) -> inplace.Model:
    """Load a checkpoint into a model, which may be on the ``meta`` device. Returns the model.

    Quantized layers stay as the file has them. ``docs/checkpoints.md`` lists the formats and the options.
    """
    quantizer = inplace.Quantizer.read({"scheme": "none", **options}, others=_OWN_OPTIONS)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"qinductor: dtype={dtype!r}: must be a float type, such as torch.bfloat16")
    inplace.refuse_scattered(model)
    checkpoint = Checkpoint(path)
    if hasattr(model, "tie_weights") and any(parameter.is_meta for parameter in model.parameters()):
        model.tie_weights()  # type: ignore[operator]  # accelerate's empty weights are untied
    slots = slots_of(model)
    match = matching.best_match(checkpoint, slots, prefix)
    matching.check(checkpoint, match, slots, parse_globs(ignore))
    floats = _check_values(checkpoint, match, slots, strict=quantizer.options.strict)

    def device_for(name: str) -> torch.device:
        own = slots[name].device
        return torch.device(device or ("cpu" if own.type == "meta" else own))

    layouts = quantizer.plan(slots, {name: device_for(name) for name in floats})
    activations = {"static": "dynamic"} if recalculate_input_scales else {}
    if quantizer.options.activations == "float":
        activations = {"static": "float", "dynamic": "float"}
    filler = _Filler(slots, {name for names in match.sources.values() for name in names}, dtype, activations)
    # Tensors made under inference mode could not be written again outside it.
    with torch.inference_mode(False), torch.no_grad():
        for source, names in match.sources.items():
            for name, value in _read(checkpoint, match, source, slots, device_for(names[0])):
                if name in layouts and isinstance(value, Tensor):
                    value = quantizer.quantize_weight(name, slots[name].module, value, layouts[name])
                filler.fill(name, value)
        for slot in slots.values():
            if not slot.persistent and device is not None:
                setattr(slot.module, slot.attribute, getattr(slot.module, slot.attribute).to(device))
    offloading.offload_with_parameters(model)
    return model


def _check_values(
    checkpoint: Checkpoint, match: Match, slots: Mapping[str, Slot], *, strict: bool
) -> set[str]:
    """Read everything on the ``meta`` device. Returns the names that get a plain tensor."""
    plain, crosswise = set(), []
    for source in match.sources:
        for name, value in _read(checkpoint, match, source, slots, torch.device("meta")):
            slot = slots[name]
            if isinstance(value, QuantizedWeight):
                is_matrix = len(value.shape) == 2
                crosswise += [name] * (
                    is_matrix and inplace.weight_order(slot.module) not in (None, value.order)
                )
            elif value.is_floating_point() != slot.dtype.is_floating_point:
                raise checkpoint.error(
                    source, f"it is {value.dtype} without a scale, and the model's is {slot.dtype}"
                )
            else:
                plain.add(name)
    if crosswise:
        reporting.warn_now(
            f"{matching.some(crosswise)} are quantized along their outputs, and so are decoded on each call. "
            "For speed, load the float file with a `scheme`.",
            strict=strict,
        )
    return plain


def _read(
    checkpoint: Checkpoint, match: Match, source: str, slots: Mapping[str, Slot], device: torch.device
) -> Iterator[tuple[str, Value]]:
    names = match.sources[source]
    shape = slots[names[0]].shape
    stops = list(accumulate(slots[name].shape[0] for name in names)) if len(names) > 1 else []
    value = checkpoint.read(source, (stops[-1], *shape[1:]) if stops else shape, device)
    try:
        if stops:
            for name, start, stop in zip(names, [0, *stops], stops, strict=False):
                yield name, rows_of(value, slice(start, stop))
        else:
            yield (
                names[0],
                with_halves_swapped(value) if match.is_bfl and flux.has_swapped_halves(source) else value,
            )
    except Unfit as unfit:
        raise checkpoint.error(source, unfit) from None


class _Filler:
    """Puts values in slots. A slot that the file leaves out gets the value of the one it is tied to."""

    def __init__(
        self,
        slots: Mapping[str, Slot],
        in_file: set[str],
        dtype: torch.dtype | None,
        activations: Mapping[str, str],
    ) -> None:
        self._slots, self._dtype, self._activations = slots, dtype, activations
        self._followers: dict[int, list[Slot]] = {}
        for name, slot in slots.items():
            if name not in in_file:
                self._followers.setdefault(slot.tie, []).append(slot)
        self._first: dict[int, Slot] = {}

    def fill(self, name: str, value: Value) -> None:
        own = self._slots[name]
        dtype = self._dtype if self._dtype and own.dtype.is_floating_point else own.dtype
        if isinstance(value, QuantizedWeight):
            value = replace(value, activations=self._activations.get(value.activations, value.activations))
        for slot in (own, *self._followers.get(own.tie, ())):
            if isinstance(value, QuantizedWeight) and slot.attribute == "weight":
                holder.hold(slot.module, value, dtype)
            else:
                self._fill_floats(
                    slot, value.effective(dtype) if isinstance(value, QuantizedWeight) else value.to(dtype)
                )

    def _fill_floats(self, slot: Slot, value: Tensor) -> None:
        if slot.is_quantized:
            holder.release(slot.module)
        first = self._first.setdefault(slot.tie, slot)
        old = None if first.is_quantized else getattr(first.module, first.attribute)
        if (
            old is not None
            and (old.device, old.dtype) == (value.device, value.dtype)
            and not old.is_inference()
        ):
            new = old.copy_(value)
        elif slot.attribute in slot.module._parameters:
            new = nn.Parameter(value, requires_grad=old is not None and old.requires_grad)
        else:
            new = value
        setattr(slot.module, slot.attribute, new)
