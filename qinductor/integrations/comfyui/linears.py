"""Plain linear layers that stand in for ComfyUI's during a compiled call, over the same weights.

ComfyUI's own decide in Python, on each call, whether to fetch, patch or decode their weight, and quantize
their input with kernels that nothing can be fused into. Here the deciding happens outside the graph.
"""

from collections.abc import Hashable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qinductor import _torch, reporting
from qinductor.checkpoints.formats import comfy as comfy_files
from qinductor.integrations.comfyui import loras
from qinductor.layouts import UnsupportedLayout
from qinductor.layouts.serialized import FLOATS, SerializedLayer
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
        self.register_parameter("bias", _as_parameter(bias))
        self.register_parameter("weight", _as_parameter(weight) if isinstance(weight, Tensor) else None)
        if isinstance(weight, QuantizedWeight):
            holder.hold(self, weight, dtype)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(
            input, self.weight.to(input.dtype), None if self.bias is None else self.bias.to(input.dtype)
        )


class WithLora(StandIn):
    """Its weight stays quantized, and its LoRAs run beside it."""

    def adapted(self, factors: loras.Factors) -> "WithLora":
        self.lora_up, self.lora_down = (StandIn(x, None, x.dtype) for x in factors)
        return self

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


class StandIns:
    """They are kept while their layer's tensors stay on the device, unchanged."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        self._kept: dict[nn.Module, tuple[StandIn | None, Hashable]] = {}
        self._factors: dict[nn.Module, tuple[list[Any], loras.Factors | None]] = {}

    def clear(self) -> None:
        self._kept.clear()
        self._factors.clear()

    def of(self, layer: Any, like: Tensor) -> StandIn | None:
        """None for a layer whose weight cannot be read, which then runs as ComfyUI runs it."""
        elsewhere = any(x is not None and x.device != like.device for x in (layer.weight, layer.bias))
        if elsewhere or layer.weight_function or layer.bias_function:
            self._kept.pop(layer, None)
            if factors := self._loras_of(layer, like):
                weight = layer.weight.to(like.device, non_blocking=True)
                bias = None if layer.bias is None else layer.bias.to(like.device, non_blocking=True)
                made = self._make(layer, weight, bias, like, WithLora)
                return made and made.adapted(factors)
            return self._make(layer, *self._fetch(layer, like), like)
        stand_in, state = self._kept.get(layer, (None, None))
        if state != _state(layer, stand_in, like):
            stand_in = self._make(layer, layer.weight, layer.bias, like)
            self._kept[layer] = stand_in, _state(layer, stand_in, like)
        return stand_in

    def _loras_of(self, layer: Any, like: Tensor) -> loras.Factors | None:
        """For a quantized weight, which ComfyUI would decode in order to patch it."""
        is_quantized = is_quantized_tensor(layer.weight) or layer.weight.dtype in comfy_files.FP8_FORMATS
        if not is_quantized or layer.bias_function or getattr(layer, "pre_quant_scale", None) is not None:
            return None
        functions = [*layer.weight_function]
        if layer not in self._factors or self._factors[layer][0] != functions:
            self._factors[layer] = functions, loras.factors_of(functions, layer.weight.shape, like)
        return self._factors[layer][1]

    def _fetch(self, layer: Any, like: Tensor) -> tuple[Tensor, Tensor | None]:
        """ComfyUI brings the weight to the device and applies its LoRAs, which it does in float."""
        from comfy.ops import cast_bias_weight

        dtype = like.dtype if layer.weight_function else layer.weight.dtype
        weight, bias = cast_bias_weight(layer, dtype=dtype, device=like.device, bias_dtype=like.dtype)
        if layer.weight.dtype in FLOATS and not is_quantized_tensor(layer.weight):
            reporting.warn(
                "ComfyUI fetches or patches some float weights on every step, so they are quantized on every "
                "step too. Load a quantized file, as `qinductor convert` or `quantize_` and `save` write.",
                strict=False,
            )
        return weight, bias

    def _make(
        self, layer: Any, weight: Tensor, bias: Tensor | None, like: Tensor, kind: type = StandIn
    ) -> Any:
        try:
            return kind(_read(layer, weight), bias, like.dtype)
        except UnsupportedLayout as error:
            reporting.warn(f"a layer is left to ComfyUI: {error}", strict=self._strict)
            return None


def _read(layer: Any, weight: Any) -> Tensor | QuantizedWeight:
    """A ``QuantizedTensor`` holds the very tensors of its file."""
    tensors = {name: x.detach().to(weight.device) for name, x in _tensors(layer, weight).items()}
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


def _tensors(layer: Any, weight: Any) -> dict[str, Tensor]:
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
    tensors = [*_tensors(layer, layer.weight).values(), *([] if layer.bias is None else [layer.bias])]
    places = [(id(x.untyped_storage()), x.storage_offset(), x.shape, x.dtype) for x in tensors]
    copied = [x for x, place in zip(tensors, places, strict=True) if place[0] not in shared]
    stamps = [watch.stamp(x, has_aliases=True) or object() for x in copied]
    return like.dtype, *places, *stamps


def is_quantized_tensor(weight: Tensor) -> bool:
    return type(weight).__name__ == "QuantizedTensor"


def _as_parameter(tensor: Tensor | None) -> Any:
    return tensor if tensor is None or isinstance(tensor, nn.Parameter) else nn.Parameter(tensor, False)
