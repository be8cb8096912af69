"""Run a ComfyUI model's blocks compiled.

Clones of a model share its modules, so nothing here changes one for longer than a call.
"""

import os
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qinductor import _torch, hardware
from qinductor.backend import backend
from qinductor.checkpoints.formats.comfy import FP8_FORMATS
from qinductor.integrations.comfyui import arguments, linears, memory
from qinductor.integrations.comfyui.fetching import Fetcher
from qinductor.modules.blocks import blocks_of
from qinductor.options import Options

# In `transformer_options`, which ComfyUI copies to each clone and hands to each call.
TILE_KEY = "qinductor_tile"
# The key of ComfyUI's own compile node, so that the later of the two nodes replaces the earlier.
_KEY = "torch.compile"
_ENTRIES = ("forward", "forward_gen", "forward_pose")  # Wan Animate 2 calls only the last two


class CompiledBlocks:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = dict(options)
        self._stand_ins = linears.StandIns(strict=bool(options.get("strict")))
        self._fetcher = Fetcher()
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def attach(self, patcher: Any) -> None:
        from comfy.patcher_extension import CallbacksMP, WrappersMP

        wrappers = {WrappersMP.APPLY_MODEL: self._apply_model, WrappersMP.PREPARE_SAMPLING: self._make_room}
        set_wrappers(patcher, _KEY, wrappers)
        for kind in (CallbacksMP.ON_CLEANUP, CallbacksMP.ON_DETACH):
            patcher.remove_callbacks_with_key(kind, _KEY)
            patcher.add_callback_with_key(kind, _KEY, self._let_go)

    def _let_go(self, *_: Any) -> None:
        """After a run, so that ComfyUI can unload the model and have its memory back."""
        self._stand_ins.clear()
        self._fetcher.clear()
        self._compiled.clear()

    def _make_room(self, executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI decides how much of the model to load by what it thinks that a step will need."""
        more = memory.make_way(patcher, blocks_of(patcher.model.diffusion_model), self._options)
        with asking_for(patcher.model, lambda shape: more):
            return executor(patcher, *args, **kwargs)

    def _apply_model(self, executor: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        model, transformer_options = executor.class_obj, args[4]
        like = torch.empty(0, device=x.device, dtype=model.get_dtype_inference())
        with ExitStack() as stack:
            # The clones of a workflow, and blocks in unlike formats, all count against one limit.
            stack.enter_context(_torch.room_for_graphs(256))
            stack.enter_context(arguments.with_dynamic_index())
            if Options.read(self._options, os.environ).attention != "exact":
                stack.enter_context(on_torchs_attention(transformer_options))
            for block in blocks_of(model.diffusion_model):
                for name in (name for name in _ENTRIES if hasattr(type(block), name)):
                    forward = self._compile(getattr(block, name), transformer_options.get(TILE_KEY))
                    stack.enter_context(
                        _replacing(vars(block), name, partial(self._call, block, forward, like))
                    )
            return executor(x, *args, **kwargs)

    def _compile(self, forward: Callable[..., Any], tile: Any) -> Callable[..., Any]:
        if (forward, tile) not in self._compiled:
            options = self._options | ({"tile": tile} if tile else {})
            self._compiled[forward, tile] = torch.compile(forward, backend=backend, options=options)
        return self._compiled[forward, tile]

    def _call(self, block: nn.Module, forward: Any, like: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        from comfy import model_prefetch

        with ExitStack() as stack:
            # After 0.33, ComfyUI replays a block's allocations, which leaves no room for ones that last.
            stack.enter_context(getattr(model_prefetch, "pause_malloc_graph", nullcontext)())
            found = list(linears.find(block))
            fetched = stack.enter_context(self._fetcher.fetched(block, [layer for *_, layer in found], like))
            for siblings, name, layer in found:
                if stand_in := self._stand_ins.of(layer, fetched.get(layer), like):
                    stack.enter_context(_replacing(siblings, name, stand_in))
            for module in (module for module in fetched if not hasattr(module, "in_features")):
                for name, x in zip(("weight", "bias"), fetched[module][:2], strict=True):
                    stack.enter_context(_replacing(module._parameters, name, linears.as_parameter(x)))
                    stack.enter_context(_replacing(vars(module), f"{name}_function", []))
            for parameters, name in list(_unreadable(block, like.device)):
                decoded = nn.Parameter(parameters[name].to(like.dtype), requires_grad=False)
                stack.enter_context(_replacing(parameters, name, decoded))
            args, kwargs = arguments.made_alike(args, kwargs)
            args = tuple(stack.enter_context(arguments.storing_later(arg)) for arg in args)
            return forward(*args, **kwargs)


def asking_for(model: Any, more: Callable[[Sequence[int]], float]) -> AbstractContextManager[None]:
    """Add to ComfyUI's estimate of the bytes that a step takes on a latent of some shape."""
    estimate = model.memory_required

    def memory_required(input_shape: Sequence[int], *args: Any, **kwargs: Any) -> float:
        return estimate(input_shape, *args, **kwargs) + more(input_shape)

    return _replacing(vars(model), "memory_required", memory_required)


def set_wrappers(patcher: Any, key: str, wrappers: Mapping[str, Callable[..., Any]]) -> None:
    """In place of those that an earlier node left under the key."""
    for kind, wrapper in wrappers.items():
        patcher.remove_wrappers_with_key(kind, key)
        patcher.add_wrapper_with_key(kind, key, wrapper)


@contextmanager
def on_torchs_attention(transformer_options: dict[str, Any]) -> Iterator[None]:
    """In place of the one that ComfyUI was started with, which the backend could not see into.

    A node that has chosen another keeps its choice.
    """
    chosen = transformer_options.get(arguments.OVERRIDE, arguments.torchs_attention)
    with _replacing(transformer_options, arguments.OVERRIDE, chosen):
        yield


def _unreadable(block: nn.Module, device: torch.device) -> Iterator[tuple[dict[str, Any], str]]:
    """Biases and norms in FP8, as ``weight_dtype`` leaves them, on a card where Triton lacks the type."""
    target = hardware.target_of(device)
    lacking = [dtype for dtype in FP8_FORMATS if not target.multiplies(dtype)]
    for module in block.modules() if lacking else ():
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.dtype in lacking:
                yield module._parameters, name


@contextmanager
def _replacing(values: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    before = {key: values[key]} if key in values else {}
    values[key] = value
    try:
        yield
    finally:
        values.update(before) if before else values.pop(key)
