"""What eager code gets as the ``weight`` of a module that holds a quantized one."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qinductor import _torch

_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


def _whole(weight: Tensor) -> Tensor:
    return weight


class WeightView(Tensor):
    """A float tensor without memory. Reading it decodes the weight, and writing to it quantizes anew.

    A view of it is another one, which knows how to ``pick`` its values from the whole weight.
    """

    holder: Any
    pick: Callable[[Tensor], Tensor]

    @staticmethod
    def __new__(cls: Any, holder: Any, pick: Callable[[Tensor], Tensor] = _whole) -> Any:
        stored = holder.stored_weight
        with torch.inference_mode(False):
            like = pick(torch.empty(stored.shape, dtype=holder.weight_dtype, device="meta"))
            view = _torch.tensor_without_memory(cls, like, stored.device)
        view.holder, view.pick = holder, pick
        return view

    @property
    def is_whole(self) -> bool:
        return self.pick is _whole

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        return self.holder.stored_weight.effective(dtype).contiguous()

    def _read(self) -> Tensor:
        return self.pick(self._decoded(self.holder.weight_dtype))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls) and args[1].is_whole:
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            if (stored := args[1].holder.stored_weight).order == (0, 1):
                return stored.linear(args[0], bias, args[1].dtype)
        if func == _SET_DATA and isinstance(args[0], cls) and args[0].is_whole:
            args[0].holder.weight = args[1]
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
        wide = {view.holder: view._decoded(torch.float32) for view in written}

        def values(view: WeightView) -> Tensor:
            return view.pick(wide[view.holder]) if any(view is other for other in written) else view._read()

        plain_args, plain_kwargs = _torch.tree_map_only(cls, values, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for holder, weight in wide.items():
            holder.write_weight(weight)
        return written[0] if written and isinstance(result, Tensor) else result

    def _viewed(self, func: Any, args: Any, kwargs: Any) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return WeightView(self.holder, self.pick)

        def pick(weight: Tensor) -> Any:
            return func(self.pick(weight), *args, **kwargs)

        like = pick(
            torch.empty(self.holder.stored_weight.shape, dtype=self.holder.weight_dtype, device="meta")
        )
        if isinstance(like, Tensor):
            return WeightView(self.holder, pick)
        return [WeightView(self.holder, lambda weight, i=i: pick(weight)[i]) for i in range(len(like))]  # type: ignore[misc]


_NEEDS_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.__repr__, Tensor.__reduce_ex__, Tensor.__deepcopy__)
