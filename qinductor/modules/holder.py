"""A module keeps its identity and its ``forward``. Only ``weight`` becomes a property, over plain buffers."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qinductor.layouts.weight import EFFECTIVE_WEIGHT, QuantizedWeight, text_as_tensor
from qinductor.modules import offloading
from qinductor.modules.view import WeightView
from qinductor.reporting import QinductorError

NOT_SHARDED = (
    "Quantized weights are not sharded: for tensor parallelism keep the model in float, and compile it with "
    "the backend, which quantizes each rank's part."
)


class Holder(nn.Module):
    """Mixed into the module's class. Each part of the weight is the buffer ``weight_<part>``."""

    float_class: type[nn.Module]
    weight_form: str
    weight_buffers: tuple[str, ...]
    weight_dtype: torch.dtype
    weight_writes = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A new layer is a float one. peft makes a convolution's LoRA factors by calling its class."""
        self.__class__ = self.float_class  # type: ignore[assignment]
        self.__init__(*args, **kwargs)  # type: ignore[misc]

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            parts = [getattr(self, name) for name in self.weight_buffers]
            return EFFECTIVE_WEIGHT(parts, self.weight_form, self.weight_dtype)
        return WeightView(self, self.stored_weight, self.weight_dtype)

    @property
    def stored_weight(self) -> QuantizedWeight:
        return QuantizedWeight.parse(self.weight_form, [getattr(self, name) for name in self.weight_buffers])

    def next_seed(self) -> int:
        """Nearest rounding would lose a small change, and the same noise twice would be a bias."""
        self.weight_writes += 1
        return self.weight_writes

    def __setattr__(self, name: str, value: Any) -> None:
        """A new ``weight`` gets new buffers, so a view of the old one can be assigned to restore it."""
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, WeightView) or not value.is_whole:
            hold(self, self.stored_weight.rewritten(value, self.next_seed()), self.weight_dtype)
        elif value.stored.parts["codes"] is not self.weight_codes:
            hold(self, value.stored, value.dtype)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" or is_sharded(param):
            raise QinductorError(
                f"qinductor: {name} of a quantized layer cannot be replaced so. {NOT_SHARDED}"
            )
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Holder":
        """Parts move with the module, but a cast changes only the type that they are decoded to."""
        parts = [getattr(self, name) for name in self.weight_buffers]

        def without_casting(tensor: Tensor) -> Tensor:
            if not any(tensor is part for part in parts):
                return fn(tensor)
            raw = tensor.view(torch.uint8)
            moved = fn(raw)
            if moved.dtype != torch.uint8:  # `Module.type` casts integers too
                return tensor.to(moved.device)
            return tensor if moved is raw else moved.view(tensor.dtype)

        self.weight_dtype = fn(parts[0].new_empty(0, dtype=self.weight_dtype)).dtype
        return super()._apply(without_casting, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """``weight`` is there, without rows: diffusers looks it up to load a LoRA, and a loader that knows
        nothing of the parts fails on its shape instead of leaving the layer random.
        """
        super()._save_to_state_dict(destination, prefix, keep_vars)
        stored = self.stored_weight
        destination[f"{prefix}weight"] = torch.empty(
            0, *stored.shape[1:], dtype=self.weight_dtype, device=stored.device
        )
        destination[f"{prefix}weight_form"] = text_as_tensor(self.weight_form)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """A float weight is quantized on its way in, and a quantized one brings its layout."""
        stored, form = self.stored_weight, state_dict.pop(f"{prefix}weight_form", None)
        weight = state_dict.pop(f"{prefix}weight", None)
        if weight is not None and (form is None or weight.numel()):
            parts = stored.rewritten(weight, seed=0).parts
            state_dict.update({f"{prefix}weight_{name}": part for name, part in parts.items()})
        elif form is not None and (text := bytes(form.tolist()).decode()) != self.weight_form:
            given = (state_dict[f"{prefix}weight_{name}"] for name in json.loads(text)["parts"])
            other = QuantizedWeight.parse(
                text, [torch.empty_like(part, device=stored.device) for part in given]
            )
            stored.check_shape(other.shape)
            hold(self, other, self.weight_dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The class has no name that pickle could import."""
        return _new_holder, (self.float_class,), self.__getstate__()

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"layout={self.stored_weight.layout.name}")))


@cache
def _holder_class(float_class: type) -> type[Holder]:
    return type(f"Quantized{float_class.__name__}", (Holder, float_class), {"float_class": float_class})


def _new_holder(float_class: type) -> Holder:
    offloading.offload_on_streams()  # this process may never call `quantize_`
    return object.__new__(_holder_class(float_class))


def hold(module: nn.Module, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Replace the module's weight with one that is decoded to ``dtype``."""
    release(module)
    del module.weight
    module.__class__ = _holder_class(module.__class__)  # type: ignore[arg-type]
    for name, part in weight.parts.items():
        module.register_buffer(f"weight_{name}", part)
    names = tuple(f"weight_{name}" for name in weight.parts)
    vars(module).update(weight_form=weight.text, weight_buffers=names, weight_dtype=dtype)


def is_sharded(parameter: Any) -> bool:
    """By the name of its class, which is slow to import."""
    return type(parameter).__name__ == "DTensor"


def release(module: nn.Module) -> None:
    """Give a holder its own class back, and a ``weight`` of None. Any other module stays as it is."""
    if isinstance(module, Holder):
        for name in (*module.weight_buffers, "weight_form", "weight_buffers", "weight_dtype"):
            delattr(module, name)
        module.__class__ = module.float_class  # type: ignore[assignment]
        module.register_parameter("weight", None)
