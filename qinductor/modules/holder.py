"""A module keeps its identity and its ``forward``. Only ``weight`` becomes a property, over plain buffers."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import reporting
from qinductor.layouts.weight import QuantizedWeight, text_as_tensor
from qinductor.modules import assignment, offloading, placeholder, projections, tracing
from qinductor.modules.history import History
from qinductor.modules.placeholder import Placeholder
from qinductor.modules.tie import Tie
from qinductor.modules.view import Origin, WeightView
from qinductor.reporting import QinductorError

NOT_SHARDED = (
    "Quantized weights are not sharded: for tensor parallelism keep the model in float, and compile it with "
    "the backend, which quantizes each rank's part."
)


class Holder(nn.Module):
    """Mixed into the module's class. Each part of the weight is the buffer ``weight_<part>``, and the
    parameter ``weight`` is a ``Placeholder``.
    """

    float_class: type[nn.Module]
    weight_form: str
    weight_buffers: tuple[str, ...]
    weight_dtype: torch.dtype
    weight_tie: Tie

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """A new layer is a float one. peft makes a convolution's LoRA factors by calling its class."""
        self.__class__ = self.float_class  # type: ignore[assignment]
        self.__init__(*args, **kwargs)  # type: ignore[misc]

    @property
    def weight(self) -> Tensor:
        is_traced = torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()
        if is_traced and self._substitute() is None:
            parts = [getattr(self, name) for name in self.weight_buffers]
            return tracing.traced_weight(parts, self.weight_form, self.weight_dtype)
        return self._parameters["weight"] if is_traced else self._eager_weight()  # type: ignore[return-value]

    @torch.compiler.disable
    def _eager_weight(self) -> Tensor:
        substitute = self._substitute()
        return (
            WeightView(Origin(self, self.weight_tie, self.weight_dtype)) if substitute is None else substitute
        )

    @property
    def own_weight(self) -> QuantizedWeight:
        """What the buffers hold."""
        return QuantizedWeight.parse(self.weight_form, [getattr(self, name) for name in self.weight_buffers])

    @property
    def stored_weight(self) -> QuantizedWeight:
        """The weight, in quantized form."""
        if (substitute := self._substitute()) is not None:
            self.weight = substitute.detach()  # type: ignore[misc]
        return self.own_weight

    def _substitute(self) -> Tensor | None:
        """Values that were put straight into ``_parameters``, as ``functional_call`` puts them."""
        given = self._parameters.get("weight")
        return None if given is None or isinstance(given, Placeholder) or not given.numel() else given

    @torch.compiler.disable
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
            return
        if placeholder.is_live(value):
            value = value.weight()
        if not isinstance(value, Tensor) or is_sharded(value):
            self.register_parameter(name, value)
        elif not value.numel():
            if not getattr(self, "_is_replica", False):  # DataParallel copies the parts itself
                placeholder.check_unchanged(self.weight_tie, value)
        elif assignment.is_in_another_module(value, self):
            self.own_weight.check_shape(value.shape)
            reporting.warn_now("a quantized layer is tied to a float weight, and so is in float again")
            release(self)
            self.register_parameter(name, value)
        else:
            assignment.assign(self, value)

    def set_weight_data(self, value: Tensor) -> None:
        assignment.assign_data(self, value)

    def __delattr__(self, name: str) -> None:
        if name == "weight":
            raise AttributeError("qinductor: the weight of a quantized layer cannot be deleted")
        super().__delattr__(name)

    def register_parameter(self, name: str, param: Any) -> None:
        if name == "weight" or is_sharded(param):
            raise QinductorError(
                f"qinductor: {name} of a quantized layer cannot be replaced so. {NOT_SHARDED}"
            )
        super().register_parameter(name, param)

    @torch.compiler.disable
    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Holder":
        """Parts move with the module, but a cast changes only the type that they are decoded to."""
        stored = self.stored_weight

        def without_casting(tensor: Tensor) -> Tensor:
            if not any(tensor is part for part in stored.parts.values()):
                return fn(tensor)
            raw = tensor.view(torch.uint8)
            moved = fn(raw)
            if moved.dtype != torch.uint8:  # `Module.type` casts integers too
                return tensor.to(moved.device)
            return tensor if moved is raw else moved.view(tensor.dtype)

        dtype = fn(stored.parts["codes"].new_empty(0, dtype=self.weight_dtype)).dtype
        with self._without_placeholder():
            super()._apply(without_casting, recurse)
        if dtype != self.weight_dtype or self.weight_codes is not stored.parts["codes"]:
            self._share(self.weight_tie, self.own_weight, dtype)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """``weight`` is there, without rows: diffusers looks it up to load a LoRA, and a loader that knows
        nothing of the parts fails on its shape instead of leaving the layer random.
        """
        origin = Origin(self, self.weight_tie, self.weight_dtype, self.stored_weight)
        super()._save_to_state_dict(destination, prefix, keep_vars)
        weight = destination[f"{prefix}weight"] = Placeholder.of(
            origin.tie, partial(WeightView, origin), self
        )
        weight.form = destination[f"{prefix}weight_form"] = text_as_tensor(self.weight_form)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *args: Any) -> None:
        """A float weight is quantized on its way in, and a quantized one brings its layout."""
        weight, form = (state_dict.pop(prefix + name, None) for name in ("weight", "weight_form"))
        codes = state_dict.get(f"{prefix}weight_codes")
        if placeholder.is_live(weight):
            if form is None:
                weight = weight.weight().read()
            elif form is not weight.form and codes is not None:
                _check_same_codes(prefix, weight.weight().origin.stored.parts["codes"], codes)
        stored, dtype = self.stored_weight, self.weight_dtype
        if weight is not None and weight.numel():
            parts = assignment.apart(stored.rewritten(weight, seed=0), stored).parts
            state_dict.update({f"{prefix}weight_{name}": part for name, part in parts.items()})
        elif form is not None:
            # Without codes the keys are missing, as a tied layer's are in a file that holds a tensor once.
            if codes is not None and (text := bytes(form.tolist()).decode()) != self.weight_form:
                stored = _room_for(text, state_dict, prefix, stored)
        elif weight is not None and codes is None:
            placeholder.check_unchanged(self.weight_tie, weight)

        changes = any(f"{prefix}weight_{name}" in state_dict for name in stored.parts)
        assigns = changes and metadata.get("assign_to_params_buffers", False)
        tie = Tie() if assigns else self.weight_tie
        if assigns or stored.text != self.weight_form:
            self._share(tie, stored, dtype)
        with self._without_placeholder():
            super()._load_from_state_dict(state_dict, prefix, metadata, *args)
        if assigns:
            self._share(tie, self.own_weight, dtype if weight is None else weight.dtype)
        if changes:
            tie.changed(History())

    def _share(self, tie: Tie, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        assignment.install({self, *tie.layers}, tie, weight, dtype)

    @contextmanager
    def _without_placeholder(self) -> Iterator[None]:
        """The dict itself changes only if need be, since Dynamo checks every tensor in one that has."""
        own = self._parameters
        others = self._parameters = {name: value for name, value in own.items() if name != "weight"}
        try:
            yield
        finally:
            self._parameters = own
            own.update({name: value for name, value in others.items() if value is not own[name]})

    def __reduce_ex__(self, protocol: Any) -> Any:
        """The class has no name that pickle could import. Ties are found again by the codes."""
        state = {name: value for name, value in self.__getstate__().items() if name != "weight_tie"}
        state["_parameters"] = {**self._parameters, "weight": self._substitute()}
        state["weight_history"] = self.weight_tie.history.states
        return _new_holder, (self.float_class,), state

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        substitute, self._parameters = self._substitute(), {"weight": None, **self._parameters}
        hold(self, self.own_weight, self.weight_dtype)
        self.weight_tie.history = History(vars(self).pop("weight_history", ()))
        if substitute is not None:
            self._parameters["weight"] = substitute  # type: ignore[assignment]

    def extra_repr(self) -> str:
        return ", ".join(filter(None, (super().extra_repr(), f"layout={self.own_weight.layout.name}")))


def _check_same_codes(prefix: str, of_weight: Tensor, given: Tensor) -> None:
    """A ``weight`` that was taken from another state dict would be passed over for this one's parts."""
    if of_weight.is_meta or given.is_meta:
        return
    if not torch.equal(of_weight.to(given.device).view(torch.uint8), given.view(torch.uint8)):
        raise QinductorError(
            f"qinductor: {prefix}weight and {prefix}weight_codes are from different quantized weights. Take "
            "all of a layer's entries from one state dict, or give `layer.weight.clone()` as its weight."
        )


def _room_for(text: str, state_dict: Any, prefix: str, old: QuantizedWeight) -> QuantizedWeight:
    """Empty parts for a state dict's weight, which has another layout than the layer's."""
    parts = (state_dict[f"{prefix}weight_{name}"] for name in json.loads(text)["parts"])
    with torch.inference_mode(False):
        weight = QuantizedWeight.parse(text, [torch.empty_like(part, device=old.device) for part in parts])
    old.check_shape(weight.shape)
    return weight


@cache
def _holder_class(float_class: type) -> type[Holder]:
    return type(f"Quantized{float_class.__name__}", (Holder, float_class), {"float_class": float_class})


def _new_holder(float_class: type) -> Holder:
    """Pickles name this function."""
    adapt_libraries()  # this process may never call `quantize_`
    return object.__new__(_holder_class(float_class))


def adapt_libraries() -> None:
    """Teach torch, accelerate and diffusers what they need of quantized layers. Others are unaffected."""
    placeholder.extend_modules()
    offloading.extend_accelerate()
    if "diffusers" in sys.modules:
        offloading.extend_groups()
        projections.extend_classes(hold, len(sys.modules))


def hold(module: nn.Module, weight: QuantizedWeight, dtype: torch.dtype) -> None:
    """Replace the module's weight with one that is decoded to ``dtype``. Layers given the same are tied."""
    if not isinstance(module, Holder):
        module._buffers.pop("weight", None)
        vars(module).pop("weight", None)
        module.__class__ = _holder_class(module.__class__)  # type: ignore[arg-type]
    assignment.install([module], assignment.tie_of(weight), weight, dtype)


def is_sharded(parameter: Any) -> bool:
    """By the name of its class, which is slow to import."""
    return type(parameter).__name__ == "DTensor"


def release(module: nn.Module) -> None:
    """Give a holder its own class back, and a ``weight`` of None. Any other module stays as it is."""
    if isinstance(module, Holder):
        assignment.leave(module)
        del module.weight_form, module.weight_dtype
        module.__class__ = module.float_class  # type: ignore[assignment]
        module._parameters["weight"] = None
