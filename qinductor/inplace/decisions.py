"""For each matrix of a model, its layout or the reason why it stays in float."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from qinductor import reporting
from qinductor.inplace.calibration import Moments
from qinductor.inplace.quantizer import Convolution, Quantizer, layer_of, weight_order
from qinductor.layouts import Layout, UnsupportedLayout, feedback
from qinductor.layouts.weight import QuantizedWeight, Value, as_matrix
from qinductor.modules import banks, holder, precision
from qinductor.modules.slots import Slot, by_tie
from qinductor.options import CONV_IS_OFF, ROUTER, matches, skip_reason
from qinductor.plans import FLOAT, IN_FLOAT
from qinductor.reporting import Intended

# The attribute that tells the passes why a module's weights are to stay in float.
_MARK = "kept_in_float"
_OVERLAPS = Intended("tied to part of another tensor, whose memory it overlaps")


@dataclass
class Decisions:
    """What one call of ``quantize_`` or ``load_`` leaves of each matrix."""

    call: str
    quantizer: Quantizer
    model: nn.Module
    slots: Mapping[str, Slot]
    layouts: dict[str, Layout] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)  # why the others stay in float
    marks: dict[nn.Module, str] = field(default_factory=dict)  # for those that compiling must leave so too

    @contextmanager
    def carried_out(self) -> Iterator[None]:
        """Report them, around the code that changes the model. Under ``strict`` this may raise first."""
        rows = [self._row(name) for name in self.slots if name in self.layouts or name in self.reasons]
        earlier = len(reporting.current().stored)
        reporting.record_stored(self.call, rows, strict=self.quantizer.options.strict)
        try:
            yield
        except BaseException:
            del reporting.current().stored[earlier:]
            raise
        finally:
            banks.restore_floats(self.model)
            holder.adapt_libraries()
        for module, reason in self.marks.items():
            setattr(module, _MARK, reason)
        for name in self.layouts:
            vars(self.slots[name].module).pop(_MARK, None)
        if self.layouts:
            precision.declare_quantized(self.model)

    def converted(self, name: str, value: Value, inputs: Moments | None = None) -> Value:
        """A value as its slot is to hold it: decoded, cast, quantized, or as it is."""
        slot, layout = self.slots[name], self.layouts.get(name)
        if isinstance(value, QuantizedWeight):
            return value if layout else value.effective(slot.dtype)
        if layout is None:
            return value.to(slot.dtype)
        order, bank = slot.bank_order or weight_order(slot.module) or (0, 1), bool(slot.bank_order)
        matrix = as_matrix(value.detach(), order, bank)
        if inputs and inputs.count and inputs.sums is not None:
            with (
                torch.inference_mode(False),
                torch.no_grad(),
                torch.autocast(value.device.type, enabled=False),
            ):
                weight = feedback.quantize(matrix, layout, inputs.sums.to(value.device), inputs.count)
        else:
            weight = self.quantizer.quantize(name, matrix, layout, value.device)
            if inputs:
                reporting.note(f"`run` gave {layer_of(name)} no input, so it is rounded to the nearest")
        return replace(
            weight,
            activations=self.quantizer.options.activations,
            shape=tuple(value.shape),
            order=order,
            bank=bank,
        )

    def _row(self, name: str) -> reporting.Layer:
        slot, layout = self.slots[name], self.layouts.get(name)
        kind, inputs, outputs = _kind_and_features(slot)
        return reporting.Layer(
            layer_of(name),
            inputs,
            outputs,
            scheme=layout.name if layout else None,
            reason=self.reasons.get(name),
            rotation=layout.rotation if layout else 1,
            kind=kind,
            taps=slot.layer.kernel_size if isinstance(slot.layer, Convolution) else (),
            nbytes=math.prod(slot.shape) * slot.dtype.itemsize,
        )


def decide(
    call: str,
    quantizer: Quantizer,
    model: nn.Module,
    slots: Mapping[str, Slot],
    values: Mapping[str, Value],
    exempt: Mapping[str, str] = {},
    kept: Collection[str] | None = None,
) -> Decisions:
    """Decide on every matrix, and warn of the options that have no effect.

    ``values`` are what the slots hold or are about to get, on the ``meta`` device. Others are left alone.
    ``exempt`` has the caller's own reasons to leave some in float, and ``kept`` overrides the model's list.
    """
    decisions = Decisions(call, quantizer, model, slots)
    kept = precision.kept_in_float32(model) if kept is None else kept
    has_scheme = quantizer.has_scheme
    no_scheme = "left in float by the checkpoint" if call != "quantize_" else "the scheme is 'none'"
    floats, routers = list[str](), banks.routers(model)
    for tied in by_tie({name: slot for name, slot in slots.items() if _is_matrix(slot)}):
        given = [values[name] for name in tied if name in values]
        is_float = not given or any(isinstance(value, Tensor) for value in given)
        floats += tied if is_float else ()
        found: dict[str, Layout | str] = {}
        for name, slot in tied.items():
            value = values.get(name) if is_float else given[0]
            if isinstance(value, QuantizedWeight) and not (is_float and has_scheme):
                found[name] = _why_not_held(slot, value.parts) or value.layout
            elif name in kept or not has_scheme:
                found[name] = Intended(precision.KEPT if name in kept else no_scheme)
            elif slot.module in routers:
                found[name] = ROUTER
            else:
                decided = _layout_or_reason(quantizer, name, slot, name in values)
                found[name] = decided if isinstance(decided, str) else exempt.get(name, decided)
        if stays := [name for name, choice in found.items() if isinstance(choice, str)]:
            other = Intended(f"tied to {layer_of(stays[0])}, which stays in float")
            decisions.reasons |= {name: x if isinstance(x, str) else other for name, x in found.items()}
            _mark(quantizer, decisions, tied, kept)
        elif is_float and len({quantizer.order_of(slot) for slot in tied.values()}) > 1:
            decisions.reasons |= dict.fromkeys(tied, Intended("tied to a layer of another kind"))
        else:
            decisions.layouts |= {name: x for name, x in found.items() if not isinstance(x, str)}
    new = [name for name in floats if name in decisions.layouts]
    is_all_float = quantizer.options.plan and set(quantizer.options.plan.layers.values()) == {FLOAT}
    if not new and has_scheme and not is_all_float:
        _warn_of_nothing(quantizer, decisions)
    has_convolutions = any(
        name in decisions.layouts or quantizer.options.skipped_by(layer_of(name), conv=True)
        for name in floats
        if isinstance(slots[name].module, Convolution)
    )
    layers, layouts = [*map(layer_of, floats)], [decisions.layouts[name] for name in new]
    quantizer.check_options(
        layers, layouts, has_convolutions=has_convolutions, has_stored=bool(decisions.layouts)
    )
    return decisions


def _layout_or_reason(quantizer: Quantizer, name: str, slot: Slot, has_value: bool) -> Layout | str:
    """The layout for a float matrix, or why it gets none."""
    if glob := _own_skip(quantizer, layer_of(name)):
        return skip_reason(glob)
    if not (order := quantizer.order_of(slot)):
        return _why_no_layer(slot)
    if not has_value:
        return _why_no_value(slot)
    experts = slot.shape[0] if slot.bank_order else 1
    n, k = slot.shape[order[bool(slot.bank_order)]], slot.shape[order[-1]]
    conv = slot.module if isinstance(slot.module, Convolution) else None
    try:
        layout = quantizer.layout_for(layer_of(name), n, k, slot.device, conv, experts)
    except UnsupportedLayout as error:
        return error.args[0]
    return _why_not_held(slot, layout.part_types(n, k)) or layout


def _own_skip(quantizer: Quantizer, layer: str) -> str | None:
    return next((glob for glob in quantizer.options.own_skips if matches(glob, layer)), None)


def _mark(
    quantizer: Quantizer, decisions: Decisions, tied: Mapping[str, Slot], kept: Collection[str]
) -> None:
    """A block that is compiled by itself sees neither the names in ``skip`` nor the model's declarations."""
    for name, slot in tied.items():
        if slot.layer and decisions.reasons[name] is IN_FLOAT:
            decisions.marks[slot.module] = IN_FLOAT
        skips = quantizer.has_scheme or decisions.call == "from_pretrained"
        glob = _own_skip(quantizer, name.rpartition(".")[0]) if skips else None
        if glob or (name in kept and slot.attribute == "weight"):
            reason = f"matches {glob!r} in skip of quantize_ or load_" if glob else precision.KEPT
            decisions.marks[slot.module] = reason
            decisions.marks |= {x.module: reason for x in tied.values() if glob and x.attribute == "weight"}


def _warn_of_nothing(quantizer: Quantizer, decisions: Decisions) -> None:
    reasons = [
        reason for name, reason in decisions.reasons.items() if quantizer.order_of(decisions.slots[name])
    ]
    why = "; ".join(list(dict.fromkeys(reasons))[:8]) or "there is no float linear layer"
    if not quantizer.options.conv and any(
        isinstance(x.module, Convolution) for x in decisions.slots.values()
    ):
        why += "; the option `conv` would take convolutions"
    reporting.warn_now(f"no layer is quantized ({why})", strict=quantizer.options.strict)


def _is_matrix(slot: Slot) -> bool:
    """Or a bank of them. A vector may have more dimensions, to be broadcast."""
    if slot.is_quantized or weight_order(slot.layer):
        return len(slot.shape) > 1
    is_learned = slot.persistent or "weight" in slot.attribute
    return is_learned and slot.dtype.is_floating_point and sum(size > 1 for size in slot.shape) > 1


def _kind_and_features(slot: Slot) -> tuple[str, int, int]:
    """For the report. A matrix of no known layer is taken to lie as a linear layer's does."""
    layer, (*bank, outputs, inputs) = slot.layer, slot.shape
    if isinstance(layer, Convolution):
        return f"conv {'x'.join(map(str, layer.kernel_size))}", layer.in_channels, layer.out_channels
    if math.prod(bank) > 1:
        return f"bank of {math.prod(bank)}", *(
            (outputs, inputs) if slot.bank_order == (0, 2, 1) else (inputs, outputs)
        )
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return "embedding", outputs, inputs
    order = weight_order(layer)
    return "linear" if order else "matrix", *((outputs, inputs) if order == (1, 0) else (inputs, outputs))


def _why_no_layer(slot: Slot) -> str:
    if isinstance(slot.layer, Convolution):
        return CONV_IS_OFF
    if isinstance(slot.layer, nn.Embedding | nn.EmbeddingBag):
        return Intended("left in float by design: an embedding is looked up, not multiplied by")
    if slot.attribute in slot.module._buffers and "weight" not in slot.attribute:
        return Intended("left in float by design: it is a buffer")
    if math.prod(slot.shape[:-2]) > 1:
        return "a bank of matrices that does not belong to one of transformers' experts"
    return "not the `weight` of a linear layer or a convolution"


def _why_no_value(slot: Slot) -> str:
    if not slot.dtype.is_floating_point or slot.dtype.itemsize == 1:
        return Intended(f"quantized by the model, to {slot.dtype}")
    return f"its weight is a {type(slot.value).__name__} of {slot.dtype}, not a plain 16- or 32-bit one"


def _why_not_held(slot: Slot, parts: Iterable[str]) -> str | None:
    """Why a slot cannot take a quantized weight in place of its tensor."""
    if slot.is_quantized:
        return None
    if slot.overlaps:
        return _OVERLAPS
    if slot.attribute != "weight":
        return None if slot.bank_order else _why_no_layer(slot)
    taken = {*slot.module._parameters, *slot.module._buffers, *slot.module._modules}
    needed = {f"weight_{part}" for part in (*parts, "form", "buffers", "dtype", "tie")}
    clash = min(taken & needed, default=None)
    return clash and f"the layer has a {clash} of its own, which is the name of a part of a quantized weight"
