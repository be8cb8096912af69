"""``quantize_``. ``load_`` and ``convert`` share its ``quantizer``, and ``load_`` also its ``plan``."""

from typing import Any, TypeVar

import torch
from torch import nn

from qinductor import reporting
from qinductor.inplace.plan import plan_for
from qinductor.inplace.quantizer import Quantizer
from qinductor.layouts.serialized import FLOATS
from qinductor.layouts.weight import Value
from qinductor.modules import holder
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


def quantize_(model: Model, **options: Any) -> Model:
    """Quantize the weights of linear layers, and with ``conv`` of convolutions, a layer at a time.

    Returns the model, which runs eagerly as well as compiled. ``docs/api.md`` lists the options.
    """
    quantizer, slots = Quantizer.read(options), slots_of(model)
    refuse_scattered(model)
    values: dict[str, Value] = {}
    for name, slot in slots.items():
        if slot.is_quantized:
            values[name] = slot.value.to("meta")
        elif type(slot.value) is nn.Parameter and slot.dtype in FLOATS and quantizer.order_of(slot):
            if slot.device.type == "meta":
                raise ValueError(f"qinductor: {name} is on the meta device. Use load_ with a scheme.")
            values[name] = torch.empty(0, device="meta")  # the weight itself would be kept alive
    plan = plan_for("quantize_", quantizer, model, slots, values)
    with plan.carried_out():
        for tied in by_tie({name: slots[name] for name in plan.layouts if not slots[name].is_quantized}):
            name, first = next(iter(tied.items()))
            fill([*tied.values()], plan.converted(name, first.value))
    return model
