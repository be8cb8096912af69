"""A module keeps its identity and its ``forward``. Only ``weight`` becomes a property, over plain buffers."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from qinductor.layouts.weight import EFFECTIVE_WEIGHT, QuantizedWeight
from qinductor.modules.view import WeightView


class Holder(nn.Module):
    """Mixed into the module's class. Each part of the weight is the buffer ``weight_<part>``."""

    float_class: type[nn.Module]
    weight_form: str
    weight_buffers: tuple[str, ...]
    weight_dtype: torch.dtype
    weight_writes = 0  # seeds the rounding: the same noise twice would be a bias

    @property
    def weight(self) -> Tensor:
        if torch.compiler.is_compiling():
            parts = [getattr(self, name) for name in self.weight_buffers]
            return EFFECTIVE_WEIGHT(parts, self.weight_form, self.weight_dtype)
        return WeightView(self)

    @property
    def stored_weight(self) -> QuantizedWeight:
        return QuantizedWeight.parse(self.weight_form, [getattr(self, name) for name in self.weight_buffers])

    def write_weight(self, weight: Tensor, *, stochastic: bool = True) -> None:
        """Quantize other values into the same buffers. Nearest rounding would lose a small change."""
        stored = self.stored_weight
        if weight.shape != stored.shape:
            raise ValueError(
                f"qinductor: the quantized weight is {list(stored.shape)}, not {list(weight.shape)}"
            )
        self.weight_writes += 1
        with torch.no_grad():
            for name, part in stored.rewritten(weight, self.weight_writes * stochastic).parts.items():
                stored.parts[name].copy_(part)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not isinstance(value, WeightView) or not value.is_whole:
            self.write_weight(value)
        elif value.holder is not self:  # tying
            hold(self, value.holder.stored_weight, value.dtype)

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

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
        """A float weight is quantized on its way in."""
        if f"{prefix}weight" in state_dict:
            self.write_weight(state_dict.pop(f"{prefix}weight"), stochastic=False)
            state_dict.update({prefix + name: getattr(self, name) for name in self.weight_buffers})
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
    return object.__new__(_holder_class(float_class))


def hold(module: nn.Module, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Replace the module's weight with one that is decoded to ``dtype``."""
    release(module)
    del module.weight
    module.__class__ = type(_new_holder(type(module)))
    for name, part in weight.parts.items():
        module.register_buffer(f"weight_{name}", part)
    names = tuple(f"weight_{name}" for name in weight.parts)
    vars(module).update(weight_form=weight.text, weight_buffers=names, weight_dtype=dtype)


def release(module: nn.Module) -> None:
    """Give a holder its own class back, and a ``weight`` of None. Any other module stays as it is."""
    if isinstance(module, Holder):
        for name in (*module.weight_buffers, "weight_form", "weight_buffers", "weight_dtype"):
            delattr(module, name)
        module.__class__ = module.float_class  # type: ignore[assignment]
        module.register_parameter("weight", None)
