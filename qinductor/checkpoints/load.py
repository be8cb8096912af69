"""``load_``: first match every name and check every shape and scale, then move one tensor at a time."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import inplace, reporting
from qinductor.checkpoints import dtypes, folders, libraries, matching, ties
from qinductor.checkpoints.folders import some
from qinductor.checkpoints.matching import Match
from qinductor.checkpoints.reader import Checkpoint
from qinductor.checkpoints.ties import Tie
from qinductor.inplace.plan import Plan, plan_for
from qinductor.inplace.quantizer import Quantizer, weight_order
from qinductor.layouts.weight import QuantizedWeight, Value
from qinductor.modules import holder
from qinductor.modules.slots import Slot, slots_of
from qinductor.options import parse_globs
from qinductor.reporting import CheckpointError

_OWN_OPTIONS = ("device", "dtype", "prefix", "ignore", "recalculate_input_scales")


def load_(
    model: inplace.Model,
    path: folders.Spelled,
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
    checkpoint = Checkpoint(path)
    libraries.tie_empty_weights(model)
    slots = slots_of(model)
    match = matching.best_match(checkpoint, model, slots, prefix)
    matching.check(checkpoint, match, model, slots, parse_globs(ignore), strict=strict)
    in_file = _check_values(checkpoint, match, slots, strict=strict)
    activations = _activations(in_file, quantizer, recalculate_input_scales)

    # Tensors made under inference mode could not be written again outside it.
    with torch.inference_mode(False), torch.no_grad():
        types, computed = dtypes.choose(model, slots, checkpoint, in_file, dtype)
        source_of = {name: source for source, names in match.sources.items() for name in names}
        tied = ties.requantize(
            slots,
            in_file,
            lambda name: dict(match.read(checkpoint, source_of[name], slots, "cpu"))[name],
            strict=strict,
        )
        targets = _targets(slots, tied, types, device)
        rest = _rest(checkpoint, slots, tied, computed)
        values = {name: in_file.get(name, in_file[tie.first]) for tie in tied for name in tie.names}
        plan = plan_for("load_", quantizer, model, targets, values)
        loader = _Loader(
            checkpoint, match, targets, {tie.first: tie for tie in tied}, quantizer, plan, activations
        )
        with plan.carried_out():
            loader.run(model)
            for name, value in rest.items():
                if (moved := value.to(targets[name].device, targets[name].dtype)) is not slots[name].value:
                    slots[name].put(moved)
    return model


def _check_values(
    checkpoint: Checkpoint, match: Match, slots: Mapping[str, Slot], *, strict: bool
) -> dict[str, Value]:
    """Read everything on the ``meta`` device. Returns what the file has for each of the model's names."""
    values, crosswise = {}, []
    for source in match.sources:
        for name, value in match.read(checkpoint, source, slots, "meta"):
            slot, values[name] = slots[name], value
            if isinstance(value, QuantizedWeight):
                if not slot.dtype.is_floating_point:
                    raise checkpoint.error(
                        source, f"it is in {value.layout.name}, and the model's is {slot.dtype}"
                    )
                is_matrix = len(value.shape) == 2
                crosswise += [name] * (is_matrix and weight_order(slot.module) not in (None, value.order))
            elif _kind(value.dtype) != _kind(slot.dtype):
                raise checkpoint.error(
                    source, f"it is {value.dtype} without a scale, and the model's is {slot.dtype}"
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
    targets = {
        name: replace(
            slot,
            dtype=types[name],
            device=torch.device(
                device if device is not None else "cpu" if slot.device.type == "meta" else slot.device
            ),
        )
        for name, slot in slots.items()
    }
    for number, tie in enumerate(tied, start=len(slots)):
        # A name that the file leaves out has no type of its own, unless the model keeps it in float32.
        widest = reduce(lambda a, b: b if b.itemsize > a.itemsize else a, (types[name] for name in tie.names))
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


@dataclass
class _Loader:
    checkpoint: Checkpoint
    match: Match
    targets: Mapping[str, Slot]
    ties: Mapping[str, Tie]  # by the name whose value they get
    quantizer: Quantizer
    plan: Plan
    activations: Mapping[str, str]

    def run(self, model: nn.Module) -> None:
        """An empty model is filled once all is read. For any other, that would take twice the memory."""
        is_empty = all(parameter.is_meta for parameter in model.parameters()) and not any(
            slot.is_quantized for slot in self.targets.values()
        )
        loaded: list[str] = []
        try:
            for tie, value in list(self._values()) if is_empty else self._values():
                self._fill(tie, value)
                loaded += tie.names
        except (CheckpointError, OSError) as error:
            raise CheckpointError(
                f"qinductor: {str(error).removeprefix('qinductor: ')}. {self._state(loaded)}"
            ) from error
        finally:
            holder.adapt_libraries()

    def _state(self, loaded: list[str]) -> str:
        if not loaded:
            return "The model is unchanged."
        done = set(loaded)
        left = [name for tie in self.ties.values() for name in tie.names if name not in done]
        return (
            f"The model is partly loaded: {len(loaded)} of {len(loaded) + len(left)} tensors were loaded "
            f"({some(loaded)}), and the others still have their earlier values ({some(left)}). "
            "Load a whole file before using it."
        )

    def _values(self) -> Iterator[tuple[Tie, Value]]:
        for source, names in self.match.sources.items():
            if any(name in self.ties for name in names):
                device = self.targets[names[0]].device
                for name, value in self.match.read(self.checkpoint, source, self.targets, device):
                    if name in self.ties:
                        yield self.ties[name], self._final(name, value)

    def _final(self, name: str, value: Value) -> Value:
        slot = self.targets[name]
        if name not in self.plan.layouts:
            return value.effective(slot.dtype) if isinstance(value, QuantizedWeight) else value.to(slot.dtype)
        if isinstance(value, Tensor):
            value = self.quantizer.quantize_weight(name, slot.module, value, self.plan.layouts[name])
        return replace(value, activations=self.activations.get(value.activations, value.activations))

    def _fill(self, tie: Tie, value: Value) -> None:
        slots = [self.targets[name] for name in tie.names]
        if isinstance(value, QuantizedWeight):
            for slot in slots:
                holder.hold(slot.module, value, slot.dtype)
            return
        old: Any = None if tie.is_split_off or slots[0].is_quantized else slots[0].value
        if old is not None and _takes(old, value):
            old.copy_(value)  # which the slots that are tied to it, or overlap it, share
            return
        parameter = None
        for slot in slots:
            if slot.is_quantized:
                holder.release(slot.module)
            slot.put(value if parameter is None else parameter)
            parameter = slot.module._parameters.get(slot.attribute, parameter)


def _takes(old: Tensor, value: Tensor) -> bool:
    """Whether a value can be copied into a tensor of the model."""
    is_expanded = any(size > 1 and not stride for size, stride in zip(old.shape, old.stride(), strict=True))
    return (
        (old.device, old.dtype) == (value.device, value.dtype) and not old.is_inference() and not is_expanded
    )
