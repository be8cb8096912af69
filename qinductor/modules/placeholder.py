"""What ``parameters()`` and ``state_dict()`` list as the ``weight`` of a quantized layer."""

import weakref
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import _torch
from qinductor.modules.tie import Tie
from qinductor.modules.view import SET_DATA, SET_REQUIRES_GRAD, WeightView, read_only, stay_frozen
from qinductor.reporting import QinductorError

# What moves, copies and files tensors. These give placeholders, since the parts are moved by themselves.
_COPIES = {
    *("to", "cpu", "cuda", "xpu", "pin_memory", "type", "type_as", "half", "bfloat16", "float", "double"),
    *("clone", "contiguous", "view", "empty_like", "share_memory_"),
}
# Their caller may have derived the spread from the placeholder's shape.
_RANDOM_FILLS = ("uniform_", "normal_")


class Placeholder(nn.Parameter):
    """A tensor of the weight's type and width, but without rows, so that it costs nothing to move or save.

    It is there so that code which walks a model's tensors cannot pass the weight by: whatever computes with
    the placeholder or writes to it gets the weight itself. A copy no longer leads to the weight, and raises.
    """

    tie: Tie | None = None
    weight: Callable[[], WeightView] | None = None
    version: object = None  # of the weight, when this copy was made
    _is_hf_initialized = True  # as in `WeightView`
    is_blank = False  # whether it was made as parts without values are
    form: Tensor | None = None  # the `weight_form` that its state dict came with

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> "Placeholder":
        if data.numel():
            raise QinductorError("qinductor: a quantized weight is replaced by assigning to `layer.weight`")
        placeholder = _torch.as_subclass(cls, data)
        placeholder.pinned = weakref.ref(placeholder)  # as in `WeightView`
        return placeholder

    @classmethod
    def of(cls, tie: Tie, weight: Callable[[], WeightView], layer: Any = None) -> "Placeholder":
        stored, dtype = tie.held(layer)
        with torch.inference_mode(False):
            placeholder = cls(torch.empty(0, *stored.shape[1:], dtype=dtype, device=stored.device))
        placeholder.tie, placeholder.weight = tie, weight
        return placeholder

    def on(self, device: Any) -> "Placeholder":
        """The same weight's placeholder, for a layer whose parts are being moved there."""
        moved = Placeholder(torch.empty(self.shape, dtype=self.dtype, device=device))
        moved.tie, moved.weight = self.tie, self.weight
        listed = (layer._parameters["weight"] for layer in (self.tie.layers if self.tie else ()))
        return next((other for other in listed if other.device == moved.device), moved)

    def is_current(self, tie: Tie) -> bool:
        return _version(self) is tie.version

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() and func in _TRACED:
            with _torch.without_subclass_functions():
                return func(*args, **kwargs or {})
        return _call(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


# What compiled code may ask a placeholder without breaking its graph.
_TRACED = (
    *(
        getattr(Tensor, name).__get__
        for name in ("dtype", "device", "layout", "shape", "ndim", "requires_grad")
    ),
    *(getattr(Tensor, name).__get__ for name in ("is_cpu", "is_cuda", "is_meta")),
    *(Tensor.is_floating_point, Tensor.numel, Tensor.dim, Tensor.size, Tensor.element_size),
)


@torch.compiler.disable
def _call(func: Any, args: Any, kwargs: Any) -> Any:
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    first = args[0] if args else None
    if _is_asked_by_an_initializer():
        return _on_weights(name, func, args, kwargs)
    if func in SET_REQUIRES_GRAD:
        return stay_frozen(*args, **kwargs)
    if name == "_foreach_copy_":
        return [target.copy_(source) for target, source in zip(*args[:2], strict=True)]
    if (func == SET_DATA or name == "copy_") and _passes_nothing(*args[:2]):
        return _pass_empty(func, *args[:2])
    if isinstance(first, Placeholder) and (name in _COPIES or name in ("data", "detach")):
        return _copy(name, func, args, kwargs)
    is_write = "out" in kwargs or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
    if func != SET_DATA and not is_write:
        try:
            with _torch.without_subclass_functions():
                result = func(*args, **kwargs)
        except (RuntimeError, IndexError):  # it needs the rows
            pass
        else:
            if name in ("numpy", "__array__"):
                return read_only(result)
            if name == "grad" or not _is_about_values(name, (args, kwargs), result):
                return result
    if getattr(Tensor, name, None) is func and name in _RANDOM_FILLS:
        raise _refusal(f"`{name}`")
    return _on_weights(name, func, args, kwargs)


def _is_asked_by_an_initializer() -> bool:
    """Those of ``nn.init`` must see the weight's own shape: they scale by it, and skip an empty tensor."""
    callers = (frame.f_back for frame in _torch.frames() if frame.f_code.co_name == "__torch_function__")
    return getattr(next(callers, None), "f_globals", None) is vars(nn.init)


def _on_weights(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    def weight_of(placeholder: Placeholder) -> WeightView:
        if placeholder.weight is None:
            raise _refusal(f"`{name}`")
        return placeholder.weight()

    weights, named = _torch.tree_map_only(Placeholder, weight_of, (args, kwargs))
    result = func(*weights, **named)
    return args[0] if args and result is weights[0] else result


def _is_about_values(name: str, arguments: Any, result: Any) -> bool:
    """Whether a call must be made on the weight. Comparing a state dict with its copy needs no values."""
    results = _torch.tensors_in(result)
    if any(x.is_floating_point() for x in results):
        return True
    reads = bool(results) or name in ("equal", "allclose", "tolist")
    return reads and all(is_live(x) or x.numel() for x in _torch.tensors_in(arguments))


def _copy(name: str, func: Any, args: Any, kwargs: Any) -> Any:
    source = args[0]
    with _torch.without_subclass_functions():
        result = func(*args, **kwargs)
    if result is source or not isinstance(result, Tensor):
        return result
    copy = Placeholder(result.detach())
    if name in ("data", "detach"):
        copy.tie, copy.weight, copy.version = source.tie, source.weight, source.version
    else:
        copy.version, copy.is_blank = _version(source), name == "empty_like"
        _lend(source)
    return copy


def is_live(value: Any) -> bool:
    """Whether it is a placeholder that leads to its weight, and not a copy."""
    return isinstance(value, Placeholder) and value.weight is not None


def _passes_nothing(target: Any, source: Any) -> bool:
    """Whether both are without rows, and no weight is being assigned to another."""
    if not isinstance(source, Tensor) or source.numel() or target.numel():
        return False
    return not (is_live(target) and is_live(source)) or source.tie is target.tie  # type: ignore[attr-defined]


def _pass_empty(func: Any, target: Tensor, source: Tensor) -> Any:
    """Offloading hands a placeholder its copy back. That restores nothing, so nothing may have changed."""
    if not isinstance(target, Placeholder):
        _lend(source)
    elif target.tie is None:
        target.version = _version(source)
    else:
        check_unchanged(target.tie, source)
        if func == SET_DATA and source.dtype != target.dtype:
            weight = target.weight()  # type: ignore[misc]
            weight.data = weight.to(source.dtype)
        target.tie.is_on_disk = func == SET_DATA and getattr(source, "is_blank", False)
    with _torch.without_subclass_functions():
        return func(target, source)


def check_unchanged(tie: Tie, empty: Tensor) -> None:
    """Raise unless an empty tensor stands for the weight as it is."""
    if not (empty.is_current(tie) if isinstance(empty, Placeholder) else tie.lent is tie.version):
        raise _refusal("restoring the weight")


@cache
def extend_modules() -> object:
    """Keep placeholders out of float layers, and have ``get_parameter`` return them.

    The cache keeps the result, and with it the check of ``data``, alive.
    """
    get_float_parameter = nn.Module.get_parameter

    @wraps(get_float_parameter)
    def get_parameter(self: nn.Module, target: str) -> nn.Parameter:
        path, _, name = target.rpartition(".")
        listed = self.get_submodule(path)._parameters.get(name)
        return listed if isinstance(listed, Placeholder) else get_float_parameter(self, target)

    def refuse(module: nn.Module, name: str, parameter: Any) -> None:
        if isinstance(parameter, Placeholder) and module._parameters.get(name) is not None:
            raise _refusal(f"the `{name}` of a float layer")

    def refuse_as_data(target: Tensor, source: Tensor) -> None:
        if isinstance(source, Placeholder) and target.numel():
            raise _refusal("the `data` of another tensor")

    nn.Module.get_parameter = get_parameter  # type: ignore[method-assign]
    nn.modules.module.register_module_parameter_registration_hook(refuse)
    return _torch.before_data_is_set(refuse_as_data)


def _version(tensor: Tensor) -> object:
    tie = getattr(tensor, "tie", None)
    return getattr(tensor, "version", None) if tie is None else tie.version


def _lend(source: Tensor) -> None:
    if isinstance(source, Placeholder) and source.tie is not None:
        source.tie.lent = source.tie.version


def _plain(placeholder: Placeholder) -> Tensor:
    with _torch.without_subclass_functions():
        return placeholder.detach()


def _refusal(purpose: str) -> QinductorError:
    return QinductorError(
        "qinductor: `parameters()` and `state_dict()` list a quantized weight as a tensor without rows, "
        f"which does not serve for {purpose}. Use `layer.weight`, or load a whole state dict."
    )
