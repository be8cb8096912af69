"""``load_``: first match every name and check every shape, then move one tensor at a time."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import inplace
from qinductor.checkpoints import flux
from qinductor.checkpoints.reader import Checkpoint
from qinductor.checkpoints.slots import Slot, Value, rows_of, slots_of, with_halves_swapped
from qinductor.layouts import Unfit
from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules import holder
from qinductor.options import matches, parse_globs
from qinductor.reporting import CheckpointError

# Other models that may share a file with one that has no prefix.
_NEIGHBOURS = ("vae", "text_encoders", "first_stage_model", "cond_stage_model", "conditioner")
_SHOWN = 4


@dataclass(frozen=True)
class _Match:
    """One reading of the file's names."""

    prefix: str
    sources: dict[str, list[str]]  # for each tensor of the file, the model's tensors in it
    missing: list[str]
    is_bfl: bool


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
    quantizer = inplace.Quantizer.read(
        {"scheme": "none", **options},
        others=("device", "dtype", "prefix", "ignore", "recalculate_input_scales"),
    )
    checkpoint, slots = Checkpoint(path), slots_of(model)
    match = _best_match(checkpoint, {name: slot for name, slot in slots.items() if slot.persistent}, prefix)
    _check_names(checkpoint, match, slots, parse_globs(ignore))
    for source in match.sources:
        for name, value in _read(checkpoint, match, source, slots, torch.device("meta")):
            if isinstance(value, Tensor) and value.is_floating_point() != slots[name].dtype.is_floating_point:
                raise checkpoint.error(
                    source, f"it is {value.dtype} without a scale, and the model's is {slots[name].dtype}"
                )

    activations = {"static": "dynamic"} if recalculate_input_scales else {}
    if quantizer.options.activations == "float":
        activations = {"static": "float", "dynamic": "float"}
    filler = _Filler(slots, {name for names in match.sources.values() for name in names}, dtype, activations)
    layers = {
        f"{name}.weight".removeprefix("."): owners
        for owners in inplace.linear_layers(model)
        for name in owners
    }
    # Tensors made under inference mode could not be written again outside it.
    with torch.inference_mode(False), torch.no_grad():
        for source, names in match.sources.items():
            own = slots[names[0]].device
            to = torch.device(device or ("cpu" if own.type == "meta" else own))
            for name, value in _read(checkpoint, match, source, slots, to):
                filler.fill(name, value)
                if (
                    isinstance(value, Tensor)
                    and slots[name].attribute == "weight"
                    and len(layers.get(name, ())) == 1
                ):
                    with suppress(Unfit):
                        quantizer.replace_weight(layers[name])
        for slot in slots.values():
            if not slot.persistent and device is not None:
                setattr(slot.module, slot.attribute, getattr(slot.module, slot.attribute).to(device))
    return model


def _best_match(checkpoint: Checkpoint, slots: Mapping[str, Slot], prefix: str | None) -> _Match:
    namings = [({name: [name] for name in slots}, False)]
    if bfl := flux.file_names(slots):
        namings.append((bfl, True))
    found = []
    for wanted, is_bfl in namings:
        anchors = [f".{name}" for name in [*wanted][:2] + [*wanted][-2:]]
        prefixes = {
            f".{key}".removesuffix(a)[1:] + "." for key in checkpoint for a in anchors if key.endswith(a)
        }
        for start in sorted({"", *prefixes}) if prefix is None else [f"{prefix.rstrip('.')}.".lstrip(".")]:
            sources = {}
            for name, held in wanted.items():
                if keys := [
                    start + spelt
                    for spelt in flux.spellings(name)[: 1 + is_bfl]
                    if start + spelt in checkpoint
                ]:
                    sources[keys[0]] = held
            filled = {slots[name].tie for held in sources.values() for name in held}
            missing = [start + name for name, held in wanted.items() if slots[held[0]].tie not in filled]
            found.append(_Match(start, sources, missing, is_bfl))
    whole = [match for match in found if not match.missing]
    if len(whole) > 1 and whole[0].prefix:
        raise CheckpointError(
            f"qinductor: {checkpoint.path} holds the model more than once. Choose with `prefix`: "
            + _some([repr(match.prefix) for match in whole])
        )
    return whole[0] if whole else max(found, key=lambda match: len(match.sources))


def _check_names(
    checkpoint: Checkpoint, match: _Match, slots: Mapping[str, Slot], ignore: Sequence[str]
) -> None:
    own = {key: key.removeprefix(match.prefix) for key in checkpoint if key.startswith(match.prefix)}
    unused = [
        key
        for key, name in own.items()
        if key not in match.sources
        and name not in slots
        and not any(matches(glob, name) or matches(glob, key) for glob in (*_NEIGHBOURS, *ignore))
    ]
    problems = [f"It lacks {_some(match.missing)}."] if match.missing else []
    problems += (
        [f"The model has no place for {_some(unused)}; `ignore` takes globs of tensors to pass over."]
        if unused
        else []
    )
    if lost := [name for name, slot in slots.items() if not slot.persistent and slot.device.type == "meta"]:
        problems.append(
            f"The model's {_some(lost)} would stay on the meta device, since files do not hold such buffers. "
            "Build the model under `accelerate.init_empty_weights()`, which computes them."
        )
    if problems:
        raise CheckpointError(f"qinductor: {checkpoint.path} does not fit the model. {' '.join(problems)}")


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + (f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else "")


def _read(
    checkpoint: Checkpoint, match: _Match, source: str, slots: Mapping[str, Slot], device: torch.device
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
