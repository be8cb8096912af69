"""``load_``, in three stages: match names and check values, decide on each matrix, and fill one at a time.

In the last, this module reads the values, the decisions convert them, and the slots take them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import inplace, reporting
from qinductor.checkpoints import dtypes, folders, libraries, matching, ties
from qinductor.checkpoints.folders import some
from qinductor.checkpoints.matching import Match
from qinductor.checkpoints.reader import Checkpoint
from qinductor.checkpoints.ties import Tie
from qinductor.inplace.decisions import Decisions, decide
from qinductor.inplace.quantizer import Quantizer, weight_order
from qinductor.layouts.weight import QuantizedWeight, Value
from qinductor.modules.slots import Slot, fill, slots_of
from qinductor.options import parse_globs
from qinductor.reporting import CheckpointError

_OWN_OPTIONS = ("device", "dtype", "prefix", "ignore", "recalculate_input_scales")


def load_(
    model: inplace.Model,
    path: folders.Spelled | Checkpoint,
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    prefix: str | None = None,
    ignore: str | Sequence[str] = (),
    recalculate_input_scales: bool = False,
    **options: Any,
) -> inplace.Model:
    """Load a checkpoint into a model, which may be on the ``meta`` device. Returns the model.

    Quantized layers stay as the file has them. ``docs/api.md`` lists the options.
    """
    quantizer = Quantizer.read({"scheme": "none", **options}, others=_OWN_OPTIONS)
    strict = quantizer.options.strict
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"qinductor: dtype={dtype!r}: must be a float type, such as torch.bfloat16")
    inplace.refuse_scattered(model)
    checkpoint = path if isinstance(path, Checkpoint) else Checkpoint(path)
    checkpoint.refuse_unknown_blocks()
    libraries.tie_empty_weights(model)
    slots = slots_of(model)
    match = matching.best_match(checkpoint, model, slots, prefix)
    matching.check(match, model, parse_globs(ignore), strict=strict)
    in_file = _check_values(match, strict=strict)
    activations = _activations(in_file, quantizer, recalculate_input_scales)

    # Tensors made under inference mode could not be written again outside it.
    with torch.inference_mode(False), torch.no_grad():
        types, computed = dtypes.choose(model, slots, checkpoint, in_file, dtype)
        tied = ties.resolve(match, in_file, strict=strict)
        targets = _targets(slots, tied, types, device)
        rest = _rest(checkpoint, slots, tied, computed)
        values = {name: in_file.get(name, in_file[tie.first]) for tie in tied for name in tie.names}
        decisions = decide("load_", quantizer, model, targets, values)
        with decisions.carried_out():
            _fill(model, decisions, tied, _values(match, decisions, tied, activations))
            for name, value in rest.items():
                if (moved := value.to(targets[name].device, targets[name].dtype)) is not slots[name].value:
                    slots[name].put(moved)
    return model


def _check_values(match: Match, *, strict: bool) -> dict[str, Value]:
    """Read everything on the ``meta`` device. Returns what the file has for each of the model's names."""
    values, crosswise = {}, []
    for name in match.pieces:
        slot = match.slots[name]
        value = values[name] = match.read(name, "meta")
        if isinstance(value, QuantizedWeight):
            fits, stored = slot.dtype.is_floating_point, f"in {value.layout.name}"
            if len(value.shape) == 2 and weight_order(slot.module) not in (None, value.order):
                crosswise.append(name)
        else:
            fits, stored = _kind(value.dtype) == _kind(slot.dtype), f"{value.dtype} without a scale"
        if not fits:
            raise match.checkpoint.error(
                match.source_of(name), f"it is {stored}, and the model's is {slot.dtype}"
            )
    if crosswise:
        reporting.warn_now(
            f"{some(crosswise)} are quantized along their outputs, and so are decoded on each call. "
            "For speed, load the float file with a `scheme`.",
            strict=strict,
        )
    return values


def _kind(dtype: torch.dtype) -> tuple[bool, ...]:
    """A cast between types of one kind keeps the values, but for rounding."""
    return dtype.is_floating_point, dtype.is_complex, dtype == torch.float4_e2m1fn_x2


def _activations(in_file: Mapping[str, Value], quantizer: Quantizer, recalculate: bool) -> dict[str, str]:
    """What the options put in place of the file's ways to quantize an input."""
    changes = {"static": "dynamic"} if recalculate else {}
    if quantizer.options.activations == "float":
        changes = {"static": "float", "dynamic": "float"}
    has_static = any(isinstance(x, QuantizedWeight) and x.activations == "static" for x in in_file.values())
    if recalculate and not (has_static and changes["static"] == "dynamic"):
        why = "the inputs stay in float" if has_static else "no layer of the file has a fixed input scale"
        quantizer.warn_unused("recalculate_input_scales", why)
    return changes


def _targets(
    slots: Mapping[str, Slot],
    tied: Sequence[Tie],
    types: Mapping[str, torch.dtype],
    device: torch.device | str | None,
) -> dict[str, Slot]:
    """The slots as they will be."""
    targets = {}
    for name, slot in slots.items():
        place = device if device is not None else "cpu" if slot.device.type == "meta" else slot.device
        targets[name] = replace(slot, dtype=types[name], device=torch.device(place))
    for number, tie in enumerate(tied, start=len(slots)):
        # A name that the file leaves out has no type of its own, unless the model keeps it in float32.
        widest = max((types[name] for name in tie.names), key=lambda dtype: dtype.itemsize)
        targets |= {name: replace(targets[name], tie=number, dtype=widest) for name in tie.names}
    return targets


def _rest(
    checkpoint: Checkpoint, slots: Mapping[str, Slot], tied: Sequence[Tie], computed: Mapping[str, Tensor]
) -> dict[str, Any]:
    """The values of the slots that the file does not fill."""
    filled = {name for tie in tied for name in tie.names}
    rest = {
        name: computed.get(name, slot.value)
        for name, slot in slots.items()
        if name not in filled and not slot.is_quantized
    }
    if lost := [name for name, value in rest.items() if value.device.type == "meta"]:
        raise CheckpointError(
            f"qinductor: {checkpoint.path} does not fit the model. The model's {some(lost)} would stay on "
            "the meta device, since files do not hold such buffers. Build the model under "
            "`accelerate.init_empty_weights()`, which computes them."
        )
    return rest


def _values(
    match: Match, decisions: Decisions, tied: Sequence[Tie], activations: Mapping[str, str]
) -> Iterator[tuple[Tie, Value]]:
    """Read each tie's value, and convert it as decided."""
    first_use = {source: at for at, source in enumerate(dict.fromkeys(map(match.source_of, match.pieces)))}
    for tie in sorted(tied, key=lambda tie: first_use[match.source_of(tie.first)]):
        value = match.read(tie.first, decisions.slots[tie.first].device)
        if isinstance(value, QuantizedWeight):
            value = replace(value, activations=activations.get(value.activations, value.activations))
        yield tie, decisions.converted(tie.first, value)


def _fill(
    model: nn.Module, decisions: Decisions, tied: Sequence[Tie], values: Iterator[tuple[Tie, Value]]
) -> None:
    """An empty model is filled once all is read. For any other, that would take twice the memory."""
    has_codes = any(slot.is_quantized for slot in decisions.slots.values())
    is_empty = not has_codes and all(parameter.is_meta for parameter in model.parameters())
    loaded: dict[str, None] = {}
    try:
        for tie, value in list(values) if is_empty else values:
            fill([decisions.slots[name] for name in tie.names], value, in_place=not tie.is_split_off)
            loaded |= dict.fromkeys(tie.names)
    except (CheckpointError, OSError) as error:
        left = [name for tie in tied for name in tie.names if name not in loaded]
        partly = (
            f"partly loaded: {len(loaded)} of {len(loaded) + len(left)} tensors were loaded "
            f"({some(loaded)}), and the others still have their earlier values ({some(left)}). "
            "Load a whole file before using it"
        )
        cause, state = str(error).removeprefix("qinductor: "), partly if loaded else "unchanged"
        raise CheckpointError(f"qinductor: {cause}. The model is {state}.") from error
