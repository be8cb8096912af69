"""What eager code gets as the ``weight`` of a module that holds a quantized one."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qinductor import _torch, reporting
from qinductor.layouts.weight import QuantizedWeight
from qinductor.modules.tie import Tie
from qinductor.reporting import QinductorError

SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
SET_REQUIRES_GRAD = (Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
_GET_DATA = Tensor.data.__get__  # type: ignore[attr-defined]
_COPIES = (Tensor.tolist, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__)
_ARRAYS = (Tensor.numpy, Tensor.__array__)
_POINTERS = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__)


def _whole(weight: Tensor) -> Tensor:
    return weight


@dataclass(frozen=True)
class Origin:
    """Where a view's values come from."""

    layer: Any
    tie: Tie
    dtype: torch.dtype
    # A layer's `weight` has none, and follows an assignment to its `data`. An alias keeps to these parts.
    parts: QuantizedWeight | None = None
    # The decoded weight under an alias of `data`, which an ordinary parameter can take as its own.
    memory: Tensor | None = None

    @property
    def stored(self) -> QuantizedWeight:
        return self.parts or self.tie.held(self.layer)[0]

    def decoded(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.stored.effective(dtype or self.dtype).contiguous()


class WeightView(Tensor):
    """A float tensor over a quantized weight. Reading it decodes the weight, and writing quantizes anew.

    A view of it is another one, which knows how to ``pick`` its values from the whole weight.
    """

    origin: Origin
    pick: Callable[[Tensor], Tensor]
    pinned: weakref.ref[Any]
    _is_hf_initialized = True  # or transformers would fill it with noise after loading

    @staticmethod
    def __new__(cls: Any, origin: Origin, pick: Callable[[Tensor], Tensor] = _whole) -> Any:
        with torch.inference_mode(False):
            if origin.memory is None:
                like = torch.empty(origin.stored.shape, dtype=origin.dtype, device="meta")
                view = _torch.tensor_without_memory(cls, pick(like))
            else:
                view = _torch.as_subclass(cls, pick(origin.memory))
        view.origin, view.pick = origin, pick
        # `swap_tensors` would exchange this object and not the layer's weight. With this, it refuses to.
        view.pinned = weakref.ref(view)
        return view

    @property
    def is_whole(self) -> bool:
        return self.pick is _whole

    def read(self) -> Tensor:
        return self.pick(self.origin.decoded())

    @torch.compiler.disable
    def __setattr__(self, name: str, value: Any) -> None:
        """``nn.Parameter(view)`` only flags a detached view, so that is turned into an ordinary parameter."""
        if name != "_is_param":
            super().__setattr__(name, value)
            return
        parameter = nn.Parameter(self.read(), self.requires_grad)
        del self.pinned
        torch.utils.swap_tensors(self, parameter)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls) and args[1].is_whole:
            if (stored := args[1].origin.stored).order == (0, 1):
                bias = args[2] if len(args) > 2 else kwargs.get("bias")
                return stored.linear(args[0], bias, args[1].origin.dtype)
        elif func is Tensor.__getitem__ and _picks_experts(*args):
            return args[0].origin.stored.experts(args[1].tolist(), args[0].dtype)
        elif func in (_GET_DATA, Tensor.detach):
            return args[0].with_memory()
        elif func == SET_DATA:
            return args[0].set_data(args[1])
        elif func in SET_REQUIRES_GRAD and args[0].origin.parts is None:
            return stay_frozen(*args, **kwargs)
        elif func in _COPIES:
            return func(args[0].read(), *args[1:], **kwargs)
        elif func in _ARRAYS:
            return read_only(func(args[0].read(), *args[1:], **kwargs))
        elif func in _POINTERS:
            raise _refusal(f"has no float memory for `{func.__name__}` to give")
        with _torch.without_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0].origin.stored.device
        if torch.Tag.inplace_view in func.tags or func.overloadpacket is torch.ops.aten.set_:
            raise _refusal(f"cannot share or rearrange its memory, as `{func.__name__}` would")
        if func.is_view:
            return args[0].viewed(func, args[1:], kwargs)
        written = [view for view in _torch.written_arguments(func, args, kwargs) if isinstance(view, cls)]
        # A write works on float32, where a change far below a step of the codes still shows. One that sees
        # the weight as another type needs its own bits.
        is_wide = all(view.dtype == view.origin.dtype for view in written)
        targets = {view.key: view.origin for view in written}
        wholes = {key: origin.decoded(torch.float32 if is_wide else None) for key, origin in targets.items()}

        def values(view: WeightView) -> Tensor:
            return view.pick(wholes[view.key]) if any(view is other for other in written) else view.read()

        plain_args, plain_kwargs = _torch.tree_map_only(cls, values, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for key, origin in targets.items():
            rounded = "copy" in func.__name__ or not is_wide
            origin.tie.overwrite(origin.stored, wholes[key], origin.dtype, rounded=rounded)
            if origin.memory is not None:
                origin.memory.copy_(origin.decoded())
        return written[0] if written and isinstance(result, Tensor) else result

    @property
    def key(self) -> int:
        """The same for the views of one weight."""
        return id(self.origin.stored.parts["codes"])

    def with_memory(self) -> "WeightView":
        origin = replace(self.origin, parts=self.origin.stored)
        if origin.stored.device.type != "meta":
            with torch.inference_mode(False):
                origin = replace(origin, memory=origin.decoded())
        return WeightView(origin, self.pick)

    def set_data(self, value: Tensor) -> None:
        origin = self.origin
        if origin.parts is not None or vars(origin.layer).get("weight_tie") is not origin.tie:
            raise _refusal("takes new `data` only through the `weight` of the layer that holds it")
        origin.layer.set_weight_data(value)

    def viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        def pick(weight: Tensor) -> Any:
            return func(self.pick(weight), *args, **kwargs)

        def pick_one(index: int, weight: Tensor) -> Tensor:
            return pick(weight)[index]

        origin = replace(self.origin, parts=self.origin.stored)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return WeightView(origin, self.pick)
        like = pick(torch.empty(origin.stored.shape, dtype=origin.dtype, device="meta"))
        if isinstance(like, Tensor):
            return WeightView(origin, pick)
        return [WeightView(origin, partial(pick_one, index)) for index in range(len(like))]


def _picks_experts(view: Any, index: Any) -> bool:
    """Decoding a token takes a copy of a few experts, for which the others need not be decoded."""
    is_list = type(index) is Tensor and index.dim() == 1 and index.dtype == torch.int64 and len(index) > 0
    return is_list and view.is_whole and view.origin.stored.bank


def stay_frozen(weight: Tensor, requires_grad: bool = True) -> Tensor:
    """No gradient reaches a quantized weight, and DDP or ``autograd.grad`` would wait for one."""
    if requires_grad:
        reporting.warn_now(
            "a quantized weight cannot be trained, and stays frozen. Train an adapter, or `skip` the layer."
        )
    return weight


def read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _refusal(what: str) -> QinductorError:
    return QinductorError(
        f"qinductor: a quantized weight {what}. Use `weight.clone()` for a float tensor of its own, and "
        "`weight.copy_(values)` to change it."
    )
