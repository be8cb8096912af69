"""``quantize_``. ``load_`` and ``convert`` share its ``quantizer``, and ``load_`` also its ``decisions``."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import nn
from tqdm.auto import tqdm

from qinductor import reporting
from qinductor.inplace import calibration
from qinductor.inplace.calibration import Moments
from qinductor.inplace.decisions import Decisions, decide
from qinductor.inplace.quantizer import Quantizer, weight_order
from qinductor.layouts import feedback
from qinductor.layouts.serialized import FLOATS
from qinductor.layouts.weight import Value
from qinductor.modules import calls, holder
from qinductor.modules.slots import by_tie, fill, slots_of

Model = TypeVar("Model", bound=nn.Module)


def refuse_scattered(model: nn.Module) -> None:
    """Offloading hooks keep the weights elsewhere, and would put them back over ours."""
    if any(map(holder.is_sharded, model.parameters())):
        raise reporting.QinductorError(f"qinductor: the model has DTensors. {holder.NOT_SHARDED}")
    for module in model.modules():
        hook = vars(module).get("_hf_hook")
        accelerate = any(getattr(part, "offload", False) for part in getattr(hook, "hooks", [hook]))
        if accelerate or "group_offloading" in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
            raise ValueError(
                "qinductor: the model is offloaded. Load or quantize it first, and offload it then."
            )


def quantize_(model: Model, *, run: Callable[[], Any] | None = None, **options: Any) -> Model:
    """Quantize the weights of linear layers, and with ``conv`` of convolutions, a layer at a time.

    With ``run``, which calls the model, weights of fewer than eight bits are rounded to suit its inputs.
    Returns the model, which runs eagerly as well as compiled. ``docs/api.md`` lists the options.
    """
    quantizer, slots = Quantizer.read(options, others=["run"]), slots_of(model)
    refuse_scattered(model)
    values: dict[str, Value] = {}
    for name, slot in slots.items():
        if slot.is_quantized:
            values[name] = slot.value.to("meta")
        elif type(slot.value) is nn.Parameter and slot.dtype in FLOATS and quantizer.order_of(slot):
            if slot.device.type == "meta":
                raise ValueError(f"qinductor: {name} is on the meta device. Use load_ with a scheme.")
            values[name] = torch.empty(0, device="meta")  # the weight itself would be kept alive
    decisions = decide("quantize_", quantizer, model, slots, values)
    ties = by_tie({name: slots[name] for name in decisions.layouts if not slots[name].is_quantized})
    waiting = {next(iter(tied)): [*tied.values()] for tied in ties}
    measured = _measured(model, run, decisions, waiting) if run is not None else ()
    with decisions.carried_out():
        for name, moments in measured:
            fill(waiting.pop(name), decisions.converted(name, slots[name].value, moments))
        for name, tied in waiting.items():
            fill(tied, decisions.converted(name, slots[name].value))
    return model


def _measured(
    model: nn.Module, run: Callable[[], Any], decisions: Decisions, names: Iterable[str]
) -> Iterable[tuple[str, Moments]]:
    """``run`` is called now, so that a fault in it leaves the model unchanged."""
    layers, widths = {}, {}
    for name in names:
        slot = decisions.slots[name]
        order = weight_order(slot.layer) or ()
        if len(order) == 2 and feedback.takes(decisions.layouts[name], slot.shape[order[1]]):
            layers[name], widths[name] = slot.module, slot.shape[order[1]]
    if decisions.quantizer.seed:
        raise ValueError("qinductor: `run` and `stochastic_rounding` are two ways to round. Give one.")
    if not layers:
        decisions.quantizer.warn_unused("run", "no linear layer gets fewer than eight bits")
        return ()
    with calls.statistics_kept(model):
        measured = calibration.measured(model, calls.record(model, run), layers, widths)
    return tqdm(measured, "qinductor: rounding", len(layers), unit="layer", leave=False)
