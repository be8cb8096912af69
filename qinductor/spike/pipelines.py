"""Tell a schedule of the steps of a diffusers pipeline."""

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qinductor import _torch
from qinductor.spike import steps

if TYPE_CHECKING:
    from qinductor.spike.schedule import SpikeSchedule

_DENOISERS = ("transformer", "transformer_2", "unet")
# Whether the text comes first in self-attention, and whether it comes last, by the start of a class's name.
_TEXT = {
    ("Flux", "Chroma", "QwenImage", "CogVideoX"): (1, 0),
    ("SD3Transformer", "HunyuanVideoTransformer"): (0, 1),
    ("Wan", "UNet"): (0, 0),
}
_hooks: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def text_tokens(model: nn.Module, text: Any) -> tuple[int, int]:
    """As a schedule's ``step`` takes them. For a model that is not known, both ends are kept."""
    names = [kind.__name__ for kind in type(_torch.uncompiled(model)).__mro__]
    first, last = next(
        (ends for name in names for starts, ends in _TEXT.items() if name.startswith(starts)), (1, 1)
    )
    count = text.shape[-2] if isinstance(text, Tensor) and text.dim() > 1 else 0
    return first * count, last * count


def follow(pipeline: Any, schedule: "SpikeSchedule") -> list[Any]:
    """The handles of the hooks."""
    models = [model for name in _DENOISERS if isinstance(model := getattr(pipeline, name, None), nn.Module)]
    if not models or not hasattr(pipeline, "scheduler"):
        raise TypeError(
            "qinductor: a schedule attaches to a pipeline with a `scheduler` and a `transformer` or `unet`, "
            f"not to a {type(pipeline).__name__}. In a loop of your own, use its `start` and `step`."
        )
    follower, hooks = _Follower(pipeline, schedule), []
    for model in models:
        for earlier in _hooks.get(_torch.uncompiled(model), ()):
            earlier.remove()
        own = _hooks[_torch.uncompiled(model)] = [
            model.register_forward_pre_hook(follower.before, with_kwargs=True),
            model.register_forward_hook(follower.after, always_call=True),
        ]
        hooks += own
    return hooks


class _Follower:
    def __init__(self, pipeline: Any, schedule: "SpikeSchedule") -> None:
        self._pipeline, self._schedule = pipeline, schedule
        # A scheduler makes new timesteps for each run, which may begin after the first of them.
        self._timesteps: Any = None
        self._first = self._last = 0

    @torch.compiler.disable
    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        scheduler = self._pipeline.scheduler
        timesteps: Any = getattr(scheduler, "timesteps", None)
        index = (
            None if timesteps is None else _index(scheduler, kwargs.get("timestep", (*args, None, None)[1]))
        )
        if index is None or index >= len(timesteps):
            return  # the model is called outside a run
        if timesteps is not self._timesteps or index < self._last:
            self._timesteps, self._first = timesteps, index
            self._schedule.start(len(timesteps) - index)
        self._last = index
        text = text_tokens(model, kwargs.get("encoder_hidden_states"))
        step = self._schedule._begin_call(index - self._first, text, id(model))
        step.within = _torch.module_call()  # after a KeyboardInterrupt, torch runs no hook
        steps.CURRENT.set(step)

    @torch.compiler.disable
    def after(self, model: nn.Module, args: Any, output: Any) -> None:
        step = steps.CURRENT.get()
        if step and step.within:
            steps.CURRENT.set(None)
            step.within = None
            if output is not None:
                self._schedule._end_call(step)


def _index(scheduler: Any, timestep: Any) -> int | None:
    if hasattr(scheduler, "step_index"):
        return scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
    if timestep is None:
        return None
    # The older schedulers, such as DDIM, do not count.
    timesteps, wanted = scheduler.timesteps.tolist(), torch.as_tensor(timestep).flatten()[0].item()
    return timesteps.index(wanted) if wanted in timesteps else None
