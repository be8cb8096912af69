"""Run a ComfyUI model's blocks compiled.

Clones of a model share its modules, so nothing here changes one for longer than a call.
"""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import _torch
from qinductor.backend import backend
from qinductor.comfyui import linears
from qinductor.weights import store

# In `transformer_options`, which ComfyUI copies to each clone and hands to each call.
TILE_KEY = "qinductor_tile"
# The key of ComfyUI's own compile node, so that the later of the two nodes replaces the earlier.
_KEY = "torch.compile"


class CompiledBlocks:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._stand_ins = linears.StandIns(strict=bool(options.get("strict")))
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def attach(self, patcher: Any) -> None:
        from comfy.patcher_extension import CallbacksMP, WrappersMP

        wrappers = {WrappersMP.APPLY_MODEL: self._apply_model, WrappersMP.PREPARE_SAMPLING: self._make_room}
        for kind, wrapper in wrappers.items():
            patcher.remove_wrappers_with_key(kind, _KEY)
            patcher.add_wrapper_with_key(kind, _KEY, wrapper)
        for kind in (CallbacksMP.ON_CLEANUP, CallbacksMP.ON_DETACH):
            patcher.remove_callbacks_with_key(kind, _KEY)
            patcher.add_callback_with_key(kind, _KEY, self._let_go)

    def _let_go(self, *_: Any) -> None:
        """After a run, so that ComfyUI can unload the model and have its memory back."""
        self._stand_ins.clear()
        self._compiled.clear()

    def _make_room(self, executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI decides how much of the model to load by what it thinks that a step will need."""
        model, quantizes = patcher.model, self._options.get("scheme") != "none"
        layers = (layer for block in blocks_of(model.diffusion_model) for _, _, layer in linears.find(block))
        copies = sum(linears.bytes_copied(layer, quantizes=quantizes) for layer in layers)
        more, own = max(copies - store.bytes_held(patcher.load_device), 0), model.memory_required
        with _replacing(vars(model), "memory_required", lambda *args, **kwargs: own(*args, **kwargs) + more):
            return executor(patcher, *args, **kwargs)

    def _apply_model(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        model, transformer_options = executor.class_obj, args[4]
        like = torch.empty(0, device=x.device, dtype=model.get_dtype_inference())
        with ExitStack() as stack:
            # The clones of a workflow, and blocks in unlike formats, all count against one limit.
            stack.enter_context(_torch.room_for_graphs(64))
            for block in blocks_of(model.diffusion_model):
                forward = self._compile(block.forward, transformer_options.get(TILE_KEY))
                stack.enter_context(
                    _replacing(vars(block), "forward", partial(self._call, block, forward, like))
                )
            return executor(x, *args, **kwargs)

    def _compile(self, forward: Callable[..., Any], tile: Any) -> Callable[..., Any]:
        if (forward, tile) not in self._compiled:
            options = self._options | ({"tile": tile} if tile else {})
            self._compiled[forward, tile] = torch.compile(forward, backend=backend, options=options)
        return self._compiled[forward, tile]

    def _call(self, block: nn.Module, forward: Any, like: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for siblings, name, layer in list(linears.find(block)):
                if stand_in := self._stand_ins.of(layer, like):
                    stack.enter_context(_replacing(siblings, name, stand_in))
            return forward(*args, **kwargs)


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The outermost members of module lists that have layers of their own, or else the model itself."""

    def search(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            is_member = isinstance(parent, nn.ModuleList) and not isinstance(
                child, nn.Sequential | nn.ModuleList
            )
            if is_member and any(linears.find(child)):
                yield child
            else:
                yield from search(child)

    return list(dict.fromkeys(search(model))) or [model]


@contextmanager
def _replacing(values: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: values[key]} if key in values else {}
    values[key] = value
    try:
        yield
    finally:
        values.update(before) if before else values.pop(key)
