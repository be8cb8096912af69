"""Tensors, their storage and the dispatcher."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "as_subclass",
    "before_data_is_set",
    "before_multi_tensor_writes",
    "hold_gpu",
    "int_mm",
    "is_copy_on_write",
    "is_sole_owner",
    "is_subclass",
    "local_shard",
    "mark_copy_on_write",
    "parts_of",
    "raw_stream",
    "reinterpret",
    "scaled_mm",
    "tensor_without_memory",
    "tensors_in",
    "tree_map",
    "tree_map_only",
    "version",
    "with_parts",
    "without_subclass_functions",
    "written_arguments",
]

hold_gpu = torch.cuda._sleep
int_mm = torch._int_mm
is_copy_on_write = torch._C._is_cow_tensor  # type: ignore[attr-defined]
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
reinterpret = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]
scaled_mm = torch._scaled_mm
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def mark_copy_on_write(tensor: torch.Tensor) -> None:
    """Mark the storage. The clone is dropped at once, so the write that clears the mark copies nothing."""
    torch._lazy_clone(tensor.detach())


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Whether nothing else holds the tensor's memory: no other tensor, DLPack capsule or slice of storage."""
    storage = tensor.untyped_storage()  # which is the second user
    return tensor._use_count() == 1 and torch._C._storage_Use_Count(storage._cdata) == 2  # type: ignore[attr-defined]


def version(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def before_multi_tensor_writes(notify: Callable[[Sequence[torch.Tensor]], None]) -> torch.library.Library:
    """While the result lives, the in-place ``_foreach`` and fused optimizer ops tell what they will write."""
    library = torch.library.Library("aten", "IMPL")
    below = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)

    def kernel(op: OpOverload, keys: Any, written: Any, *args: Any, **kwargs: Any) -> Any:
        notify(written)
        return op.redispatch(keys & below, written, *args, **kwargs)

    for name in dir(torch):
        if name.startswith(("_foreach_", "_fused_")) and name.endswith("_"):
            packet = getattr(torch.ops.aten, name)
            for op in (getattr(packet, overload) for overload in packet.overloads()):
                library.impl(op, partial(kernel, op), "BackendSelect", with_keyset=True)
    return library


def before_data_is_set(check: Callable[[torch.Tensor, torch.Tensor], None]) -> torch.library.Library:
    """While the result lives, ``target.data = source`` calls ``check``. It never asks the source's class."""
    library = torch.library.Library("aten", "IMPL")
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(target: torch.Tensor, source: torch.Tensor) -> bool:
        with torch._C.DisableTorchFunction():
            check(target, source)
            return op.decompose(target, source)

    # Inference mode skips all but the last.
    for key in ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU", "BackendSelect"):
        library.impl(op, kernel, key)
    return library


def tensors_in(nested: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(nested) if isinstance(leaf, torch.Tensor)]


def is_subclass(fake: torch.Tensor) -> bool:
    """Whether a traced value stands for something other than a plain, strided tensor."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(fake)
    return type(fake) is not torch._subclasses.FakeTensor or wrapped or fake.layout != torch.strided


def parts_of(tensor: Any) -> dict[str, torch.Tensor]:
    """The tensors that a subclass wraps, by attribute; none for any other value."""
    names = tensor.__tensor_flatten__()[0] if is_traceable_wrapper_subclass(tensor) else []
    return {name: getattr(tensor, name) for name in names if isinstance(getattr(tensor, name), torch.Tensor)}


def with_parts(tensor: Any, parts: Mapping[str, torch.Tensor]) -> torch.Tensor:
    names, context = tensor.__tensor_flatten__()
    inner = {name: parts.get(name, getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def local_shard(dtensor: Any) -> torch.Tensor:
    """The very tensor that a DTensor wraps, where ``to_local`` may give a view of it."""
    return dtensor._local_tensor


def tensor_without_memory(cls: Any, like: torch.Tensor) -> Any:
    """It asks its class for ``prim.device``. Underneath it is a meta tensor, which no other takes as data."""
    return torch.Tensor._make_wrapper_subclass(
        cls,
        like.shape,
        like.stride(),
        like.storage_offset(),
        dtype=like.dtype,
        device=torch.device("meta"),
        dispatch_device=True,
    )


def as_subclass(cls: Any, tensor: torch.Tensor, requires_grad: bool = False) -> Any:
    """A leaf on the same memory."""
    return torch.Tensor._make_subclass(cls, tensor, requires_grad)


def written_arguments(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors that a call writes to, those in lists included."""
    schema = op._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | dict(kwargs)
    return tree_leaves([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])
