"""Tell a spike schedule of the steps of ComfyUI's samplers."""

from functools import partial
from typing import Any

from torch import Tensor

from qinductor.integrations.comfyui import memory
from qinductor.integrations.comfyui.blocks import asking_for, on_torchs_attention, set_wrappers
from qinductor.modules.blocks import blocks_of
from qinductor.spike.pipelines import text_tokens
from qinductor.spike.schedule import SpikeSchedule

_KEY = "qinductor_spike"


class Follower:
    def __init__(self, schedule: SpikeSchedule) -> None:
        self._schedule = schedule
        self._sigmas: list[float] = []  # at which the steps of the present run begin

    def attach(self, patcher: Any) -> None:
        from comfy.patcher_extension import WrappersMP

        wrappers = {WrappersMP.SAMPLER_SAMPLE: self._sample, WrappersMP.APPLY_MODEL: self._apply}
        set_wrappers(patcher, _KEY, wrappers | {WrappersMP.PREPARE_SAMPLING: self._make_room})

    def _make_room(self, executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
        blocks = blocks_of(patcher.model.diffusion_model) if self._schedule.cache else []
        with asking_for(patcher.model, partial(memory.of_step_cache, patcher, blocks)):
            return executor(patcher, *args, **kwargs)

    def _sample(self, executor: Any, guider: Any, sigmas: Tensor, *args: Any, **kwargs: Any) -> Any:
        self._sigmas = sigmas[:-1].tolist()
        self._schedule.start(max(len(self._sigmas), 1))
        try:
            return executor(guider, sigmas, *args, **kwargs)
        finally:
            self._sigmas = []
            self._schedule.detach()

    def _apply(self, executor: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self._sigmas:
            return executor(x, sigma, *args, **kwargs)
        # A sampler may call the model between two steps, which counts as the earlier one.
        now, (_, text, _, options) = sigma.max().item(), args[:4]
        index = max(sum(start >= now * (1 - 1e-6) for start in self._sigmas) - 1, 0)
        # Which prompts share a batch depends on the memory that is free.
        branch = (x.device, *options.get("uuids", ()))
        tokens = text_tokens(executor.class_obj.diffusion_model, text) or (0, 0)
        with self._schedule.step(index, text_tokens=tokens, branch=branch), on_torchs_attention(options):
            return executor(x, sigma, *args, **kwargs)
