"""What eager code gets as the ``weight`` of a module that holds a quantized one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor import _torch
from qinductor.layouts.weight import QuantizedWeight

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _whole(weight: Tensor) -> Tensor:
    return weight


class WeightView(Tensor):
    """A float tensor without memory. Reading it decodes the weight, and writing to it quantizes anew.

    A view of it is another one, which knows how to ``pick`` its values from the whole weight.
    """

    holder: Any
    stored: QuantizedWeight
    pick: Callable[[Tensor], Tensor]

    @staticmethod
    def __new__(
        cls: Any,
        holder: Any,
        stored: QuantizedWeight,
        dtype: torch.dtype,
        pick: Callable[[Tensor], Tensor] = _whole,
    ) -> Any:
        with torch.inference_mode(False):
            view = _torch.tensor_without_memory(
                cls, pick(torch.empty(stored.shape, dtype=dtype, device="meta")), stored.device
            )
        view.holder, view.stored, view.pick = holder, stored, pick
        return view

    @property
    def is_whole(self) -> bool:
        return self.pick is _whole

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        return self.stored.effective(dtype).contiguous()

    def _read(self) -> Tensor:
        return self.pick(self._decoded(self.dtype))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls) and args[1].is_whole:
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            if (stored := args[1].stored).order == (0, 1):
                return stored.linear(args[0], bias, args[1].dtype)
        if func == _SET_DATA and isinstance(args[0], cls) and args[0].is_whole:
            args[0].holder.weight = args[1]
            args[0].stored = args[0].holder.stored_weight
            return None
        if func in _NEEDS_MEMORY:
            return func(args[0]._read(), *args[1:], **kwargs or {})
        with _torch.without_subclass_functions():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func.is_view:
            return args[0]._viewed(func, args[1:], kwargs)
        # A write works on float32, where a change far below a step of the codes still shows.
        written = [view for view in _torch.written_arguments(func, args, kwargs) if isinstance(view, cls)]
        wide = {id(view.stored): (view, view._decoded(torch.float32)) for view in written}

        def values(view: WeightView) -> Tensor:
            return (
                view.pick(wide[id(view.stored)][1])
                if any(view is other for other in written)
                else view._read()
            )

        plain_args, plain_kwargs = _torch.tree_map_only(cls, values, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for view, weight in wide.values():
            for name, part in view.stored.rewritten(weight, view.holder.next_seed()).parts.items():
                view.stored.parts[name].copy_(part)
        return written[0] if written and isinstance(result, Tensor) else result

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        def pick(weight: Tensor) -> Any:
            return func(self.pick(weight), *args, **kwargs)

        def pick_one(index: int, weight: Tensor) -> Tensor:
            return pick(weight)[index]

        view = partial(WeightView, self.holder, self.stored, self.dtype)
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return view(self.pick)
        like = pick(torch.empty(self.stored.shape, dtype=self.dtype, device="meta"))
        if isinstance(like, Tensor):
            return view(pick) if like.dtype == self.dtype else pick(self._decoded(self.dtype))
        return [view(partial(pick_one, index)) for index in range(len(like))]


_NEEDS_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__)
