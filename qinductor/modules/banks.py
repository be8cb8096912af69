"""The experts of transformers' mixtures, which keep a matrix for each expert in one tensor: a *bank*.

A quantized bank is the ``weight`` of a module of its own, and the experts' attribute becomes a property. So
each of transformers' implementations of experts reads it as it would the float tensor.
"""

import importlib
import importlib.util
from functools import cache
from typing import Any

from torch import Tensor, nn

_NAMES = ("gate_up_proj", "up_proj", "down_proj")
_SUFFIX = "_bank"
_ROUTERS = ("gate", "router")


class Bank(nn.Module):
    """Holds ``[experts, N, K]``, or ``[experts, K, N]`` if it is transposed."""

    weight: Tensor

    def __init__(self, is_transposed: bool) -> None:
        super().__init__()
        self.is_transposed = is_transposed
        self.register_parameter("weight", None)

    def forward(self) -> Tensor:
        """An offloading hook has the weight on the device during this call only. A view keeps it there."""
        return self.weight[...]


class _Experts(nn.Module):
    """Mixed into the experts' class."""

    float_class: type[nn.Module]
    banks: tuple[str, ...]

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        for name in (prefix + name for name in self.banks if prefix + name in state_dict):
            state_dict[f"{name}{_SUFFIX}.weight"] = state_dict.pop(name)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_experts, (self.float_class, self.banks), self.__getstate__()


@cache
def _experts_class(float_class: type, banks: tuple[str, ...]) -> type:
    def weight_of(name: str) -> property:
        def read(self: Any) -> Tensor:
            bank = getattr(self, name + _SUFFIX)
            return bank() if hasattr(bank, "_hf_hook") else bank.weight

        return property(read)

    _refuse_adapters()
    members = {"float_class": float_class, "banks": banks} | {name: weight_of(name) for name in banks}
    return type(f"Quantized{float_class.__name__}", (_Experts, float_class), members)


def _new_experts(float_class: type, banks: tuple[str, ...]) -> Any:
    """Pickles name this function."""
    return object.__new__(_experts_class(float_class, banks))


def order_of(module: nn.Module, attribute: str, shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The order that puts a bank's inputs last. None for any other tensor."""
    is_float_bank = attribute in _NAMES and hasattr(module, "_apply_gate") and len(shape) == 3
    if not (is_float_bank or isinstance(module, Bank)):
        return None
    return (0, 2, 1) if getattr(module, "is_transposed", False) else (0, 1, 2)


def holder_for(experts: Any, attribute: str) -> nn.Module:
    """The module that is to hold a tensor in quantized form. For a float bank, a new one takes its place."""
    if attribute == "weight":
        return experts
    if attribute in experts._parameters:
        del experts._parameters[attribute]
        experts.add_module(attribute + _SUFFIX, Bank(experts.is_transposed))
        _set_class(experts)
    return experts.get_submodule(attribute + _SUFFIX)


def restore_floats(model: nn.Module) -> None:
    """Undo ``holder_for`` where a float tensor has taken a quantized one's place."""
    for experts in [module for module in model.modules() if isinstance(module, _Experts)]:
        for name in [name for name in experts.banks if type(experts.get_submodule(name + _SUFFIX)) is Bank]:
            experts._parameters[name] = experts._modules.pop(name + _SUFFIX).weight  # type: ignore[union-attr,assignment]
        _set_class(experts)


def _set_class(experts: Any) -> None:
    held = tuple(name for name in _NAMES if name + _SUFFIX in experts._modules)
    float_class: Any = getattr(experts, "float_class", type(experts))
    experts.__class__ = _experts_class(float_class, held) if held else float_class


@cache
def _refuse_adapters() -> None:
    """peft adapts a bank by finding its parameter, and would leave out one that it does not find."""
    if importlib.util.find_spec("peft") is None:
        return
    tuner: Any = importlib.import_module("peft.tuners.tuners_utils").BaseTuner
    inject = getattr(tuner, "_inject_parameters", None)

    def inject_or_raise(self: Any, peft_config: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        for name in (float_name(name) for name, x in model.named_modules() if isinstance(x, Bank)):
            if any(f".{name}".endswith(f".{target}") for target in peft_config.target_parameters):
                raise ValueError(
                    f"qinductor: this adapter changes {name}, which is quantized. Merge it into the float "
                    "model and quantize then, or leave the experts in float with `skip`."
                )
        return inject(self, peft_config, model, *args, **kwargs)  # type: ignore[misc]

    tuner._inject_parameters = inject_or_raise


def routers(model: nn.Module) -> set[nn.Module]:
    """The layers beside a mixture's experts that score them."""
    mixtures = (x for x in model.modules() if any(hasattr(child, "_apply_gate") for child in x.children()))
    named = (child for mixture in mixtures for name, child in mixture.named_children() if name in _ROUTERS)
    return {layer for router in named for layer in router.modules()}


def float_name(name: str) -> str:
    """A name in a ``state_dict``, or of a layer, as the float model has it."""
    stem = name.removesuffix(".weight").removesuffix(_SUFFIX)
    return stem if name.startswith(stem + _SUFFIX) and stem.rpartition(".")[2] in _NAMES else name


def spellings(name: str) -> tuple[str, ...]:
    """What a file may call a tensor: as the float model does, as a quantized one does, or as ComfyUI does."""
    own = float_name(name)
    return (own, f"{own}{_SUFFIX}.weight", f"{own}.weight") if own.rpartition(".")[2] in _NAMES else (name,)
