"""Tell a schedule of the steps of a diffusers pipeline."""

import inspect
import re
import weakref
from collections.abc import Hashable, Iterator
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from qinductor import _torch
from qinductor.spike import steps

_DENOISER = re.compile(r"(\w+_)?(transformer|unet)(_\w+)?")  # as a pipeline's attribute
_TIMESTEP, _PROMPT = ("timestep", "t"), ("encoder_hidden_states", "cap_feats", "context")
# Whether the text comes first in self-attention, and whether it comes last, by the start of a class's name.
_TEXT = {
    ("Flux", "Chroma", "QwenImage", "CogVideoX", "Krea2", "MiniMaxH3"): (1, 0),
    ("SD3Transformer", "HunyuanVideoTransformer", "ZImage"): (0, 1),
    ("Wan", "LTX", "UNet"): (0, 0),
}
_PADDING = 32  # a model may fill up the text at its end to a multiple of this
_NO_RUN = (
    "the spike schedule is left out of this call of the model, which is no step of a pipeline's run. "
    "In a loop of your own, use its `start` and `step`."
)
_NO_TEXT = (
    "the spike schedule finds no prompt among the model's arguments, so text may be dropped like any other "
    "tokens. Give `attach` its `text_tokens`: (0, 0) if self-attention has none."
)
_NOT_STEPPED = (
    "the spike schedule is left out of this call of the model: its timestep is a new one, but the pipeline's "
    "`scheduler` has taken no step. In a loop of your own, use the schedule's `start` and `step`."
)
_SPREAD_TEXT = (
    "spike attention is left out, because context parallelism spreads the text among the image's tokens, "
    "where it might be dropped. Set the schedule's `spike` to False; the step cache is not affected."
)
_hooks: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


class Schedule(Protocol):
    """What the hooks need of a schedule."""

    spike: bool

    def start(self, steps: int) -> None: ...
    def _begin_call(self, index: int, text_tokens: tuple[int, int], branch: Hashable) -> steps.Step: ...
    def _end_call(self, step: steps.Step) -> None: ...
    def _warn(self, message: str) -> None: ...


def text_tokens(model: nn.Module, prompt: Any) -> tuple[int, int] | None:
    """As a schedule's ``step`` takes them, if they can be told. For an unknown model, both ends are kept."""
    names = [kind.__name__ for kind in type(_torch.uncompiled(model)).__mro__]
    known = (ends for name in names for starts, ends in _TEXT.items() if name.startswith(starts))
    first, last = next(known, (1, 1))
    # A batch is a tensor [B, S, ...], or a list of tensors [S, ...].
    prompts = prompt if isinstance(prompt, list | tuple) else [prompt[0]] if torch.is_tensor(prompt) else []
    if not prompts or not all(isinstance(x, Tensor) and x.dim() > 1 for x in prompts):
        return None if first or last else (0, 0)
    tokens = max(map(len, prompts))
    return first * tokens, last * -(-tokens // _PADDING) * _PADDING


def follow(pipeline: Any, schedule: Schedule, text: tuple[int, int] | None) -> list[Any]:
    """The handles of the hooks."""
    named = (getattr(pipeline, name) for name in dir(pipeline) if _DENOISER.fullmatch(name))
    models = dict.fromkeys(model for model in named if isinstance(model, nn.Module))
    if not models or not hasattr(pipeline, "scheduler"):
        raise TypeError(
            "qinductor: a schedule attaches to a pipeline with a `scheduler` and a `transformer` or `unet`, "
            f"not to a {type(pipeline).__name__}. In a loop of your own, use its `start` and `step`."
        )
    follower, hooks = _Follower(schedule, text), []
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
    def __init__(self, schedule: Schedule | None, text: tuple[int, int] | None = None) -> None:
        self._schedule, self._text = schedule, text
        # A scheduler makes new timesteps for each run, which may begin after the first of them.
        self._timesteps: Any = None
        self._first = self._last = 0
        self._first_timestep: float | None = None

    def __reduce__(self) -> Any:
        """A copy of the model takes its hooks along, but not the schedule. Pickles name this class."""
        return _Follower, (None,)

    @torch.compiler.disable
    def before(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        schedule = self._schedule
        if schedule is None or steps.current():
            return
        timestep, prompt = _timestep_and_prompt(model, args, kwargs)
        index = self._step_of(schedule, timestep)
        if index is None:
            return
        text = self._text or text_tokens(model, prompt)
        step = schedule._begin_call(index, text or (0, 0), id(model))
        if schedule.spike and text is None:
            schedule._warn(_NO_TEXT)
        elif schedule.spike and text != (0, 0) and not self._text and _splits_tokens(model):
            schedule._warn(_SPREAD_TEXT)
            step.selection = None
        step.within = _module_call()  # after a KeyboardInterrupt, torch runs no hook
        steps.CURRENT.set(step)

    def _step_of(self, schedule: Schedule, timestep: Any) -> int | None:
        """The step of the run that this call is in, which starts the run if it is a new one."""
        # Pipelines share models, so it is the calling one whose scheduler counts.
        scheduler: Any = next((x.scheduler for x in _callers() if hasattr(x, "scheduler")), None)
        timesteps: Any = getattr(scheduler, "timesteps", None)
        index = None if timesteps is None else _index(scheduler, timestep)
        if index is None or index >= len(timesteps):
            schedule._warn(_NO_RUN)
            return None
        if timesteps is not self._timesteps or index < self._last:
            self._timesteps, self._first, self._first_timestep = timesteps, index, _number(timestep)
            schedule.start(len(timesteps) - index)
        elif getattr(scheduler, "step_index", 0) is None and _number(timestep) != self._first_timestep:
            schedule._warn(_NOT_STEPPED)  # the pipeline may step copies of it
            return None
        self._last = index
        return index - self._first

    @torch.compiler.disable
    def after(self, model: nn.Module, args: Any, output: Any) -> None:
        step = steps.CURRENT.get()
        if self._schedule and step and step.within:
            steps.CURRENT.set(None)
            step.within = None
            if output is not None:
                self._schedule._end_call(step)


def _timestep_and_prompt(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """By the names of the class's parameters, since a hook may have replaced the model's own ``forward``."""
    _, *names = inspect.signature(type(_torch.uncompiled(model)).forward).parameters
    given = dict(zip(names, args, strict=False)) | kwargs
    usual = args[1] if len(args) > 1 else None, None
    return [
        next((given[name] for name in wanted if name in given), default)
        for wanted, default in zip((_TIMESTEP, _PROMPT), usual, strict=True)
    ]


def _callers() -> Iterator[Any]:
    """The objects whose ``__call__`` is under way, innermost first."""
    return (frame.f_locals.get("self") for frame in _torch.frames() if frame.f_code.co_name == "__call__")


def _module_call() -> FrameType | None:
    """For a hook, the frame that goes on to call the module's ``forward``."""
    return next((f for f in _torch.frames() if f.f_code.co_filename == nn.modules.module.__file__), None)


def _index(scheduler: Any, timestep: Any) -> int | None:
    if hasattr(scheduler, "step_index"):
        return scheduler.step_index or getattr(scheduler, "begin_index", None) or 0
    # The older schedulers, such as DDIM, do not count.
    timesteps, wanted = scheduler.timesteps.tolist(), _number(timestep)
    return timesteps.index(wanted) if wanted in timesteps else None


def _number(timestep: Any) -> float | None:
    """The largest: where each token has a timestep of its own, those of an input picture are 0."""
    return torch.as_tensor(timestep).max().item() if isinstance(timestep, Tensor | float | int) else None


def _splits_tokens(model: nn.Module) -> bool:
    return bool(getattr(getattr(model, "_parallel_config", None), "context_parallel_config", None))
