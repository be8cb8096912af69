"""Plain linear layers that stand in for ComfyUI's during a compiled call, over the same weights.

ComfyUI's own decide in Python, on each call, whether to fetch, patch or decode their weight, and quantize
their input with kernels that nothing can be fused into. Here the deciding happens outside the graph.
"""

from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qinductor import _torch, reporting
from qinductor.checkpoints.formats import comfy as comfy_files
from qinductor.integrations.comfyui import loras
from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.serialized import SerializedLayer
from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules import holder
from qinductor.weights import watch


class StandIn(nn.Linear):
    # Some of ComfyUI's models hand a layer to its helpers, which read these.
    comfy_cast_weights = False
    comfy_force_forward = _full_precision_mm = True  # so they call it, and no kernel of their own
    weight_function = bias_function = ()

    def __init__(self, weight: Tensor | QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = weight.shape
        self.register_parameter("bias", as_parameter(bias))
        self.register_parameter("weight", as_parameter(weight) if isinstance(weight, Tensor) else None)
        if isinstance(weight, QuantizedWeight):
            holder.hold(self, weight, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(
            input, self.weight.to(input.dtype), None if self.bias is None else self.bias.to(input.dtype)
        )


class WithLora(StandIn):
    """Its weight stays quantized, and its LoRAs run beside it."""

    def __init__(self, weight: Any, bias: Tensor | None, dtype: torch.dtype, factors: loras.Factors) -> None:
        super().__init__(weight, bias, dtype)
        self.lora_up, self.lora_down = (StandIn(x, None, x.dtype) for x in factors)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + self.lora_up(self.lora_down(input))


def find(module: nn.Module) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """Each linear layer below a module that is as ComfyUI made it, with its name among its siblings."""
    for name, child in module._modules.items():
        if child is None:
            continue
        if (type(child).__module__, type(child).__name__) == ("comfy.ops", "Linear"):
            if not _torch.is_hooked(child) and getattr(child, "weight", None) is not None:
                yield module._modules, name, child
        else:
            yield from find(child)


class Fetched(NamedTuple):
    """A module's tensors on the device, with the LoRAs that are not in them."""

    weight: Tensor
    bias: Tensor | None
    factors: loras.Factors | None = None
    lasts: bool = False  # whether the values stay until ComfyUI hands out other tensors
    parts: dict[str, Tensor] | None = None  # if given, these are on the device, and ``weight`` is not


class StandIns:
    """They are kept while their layer's tensors stay on the device, unchanged."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._kept: dict[nn.Module, tuple[StandIn | None, Any]] = {}

    def clear(self) -> None:
        self._kept.clear()

    def of(self, layer: Any, fetched: Fetched | None, like: Tensor) -> StandIn | None:
        """None for a layer whose weight cannot be read, which then runs as ComfyUI runs it."""
        stand_in, state = self._kept.pop(layer, (None, None))
        if fetched is None:
            if isinstance(state, Tensor) or state != _state(layer, stand_in, like):
                stand_in = self._make(layer, Fetched(layer.weight, layer.bias), like)
                state = _state(layer, stand_in, like)
        elif state is not fetched.weight:
            stand_in, state = self._make(layer, fetched, like), fetched.weight
        if fetched is None or fetched.lasts:
            self._kept[layer] = stand_in, state
        return stand_in

    def _make(self, layer: Any, fetched: Fetched, like: Tensor) -> StandIn | None:
        try:
            weight = _read(layer, fetched.weight, fetched.parts or parts_of(layer, fetched.weight))
        except UnsupportedLayout as error:
            reporting.warn(f"a layer is left to ComfyUI: {error}", strict=self._strict)
            return None
        if fetched.factors:
            return WithLora(weight, fetched.bias, like.dtype, fetched.factors)
        return StandIn(weight, fetched.bias, like.dtype)


def _read(layer: Any, weight: Any, parts: dict[str, Tensor]) -> Tensor | QuantizedWeight:
    tensors = {name: x.detach().to(parts["weight"].device) for name, x in parts.items()}
    if is_quantized_tensor(weight):
        description = {**vars(weight.params), "format": layer.quant_format}
        description[comfy_files.WEIGHT_ONLY] = bool(getattr(layer, "_full_precision_mm_config", False))
    elif type(weight) not in (Tensor, nn.Parameter):
        raise UnsupportedLayout(f"its weight is a {type(weight).__name__}")
    elif weight.dtype in comfy_files.FP8_FORMATS:
        description = comfy_files.unscaled_description(weight.dtype, has_input_scale=False)
    elif "pre_quant_scale" in tensors:
        return weight * tensors["pre_quant_scale"].to(weight.dtype)
    else:
        return weight
    stored = comfy_files.read(SerializedLayer(description, tensors, tuple(weight.shape)))
    if tensors:
        raise UnsupportedLayout(f"{stored.layout.name} has no use for its {', '.join(tensors)}")
    return stored


def parts_of(layer: Any, weight: Any) -> dict[str, Tensor]:
    """A ``QuantizedTensor`` holds the very tensors of its file."""
    own = weight.state_dict("weight") if is_quantized_tensor(weight) else {"weight": weight}
    names = ("input_scale", "pre_quant_scale")
    return own | {name: x for name in names if (x := getattr(layer, name, None)) is not None}


def _state(layer: Any, stand_in: StandIn | None, like: Tensor) -> Hashable:
    """What changes when the stand-in is out of date. A write to memory that it shares reaches it anyway."""
    if stand_in is None:
        return id(layer.weight)
    shared = {
        id(x.untyped_storage())
        for x in (*stand_in._parameters.values(), *stand_in._buffers.values())
        if x is not None
    }
    tensors = [*parts_of(layer, layer.weight).values(), *([] if layer.bias is None else [layer.bias])]
    places = [(id(x.untyped_storage()), x.storage_offset(), x.shape, x.dtype) for x in tensors]
    copied = [x for x, place in zip(tensors, places, strict=True) if place[0] not in shared]
    stamps = [watch.stamp(x, has_aliases=True) or object() for x in copied]
    return like.dtype, *places, *stamps


def is_quantized_tensor(weight: Tensor) -> bool:
    return type(weight).__name__ == "QuantizedTensor"


def as_parameter(tensor: Tensor | None) -> Any:
    return tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
