"""A schedule that follows one of diffusers' pipelines."""

import contextlib
import copy

import diffusers
import pytest
import torch
from families import generate, tiny_pipeline
from helpers import DEVICE, fusions, sqnr
from schedules import kinds, variants  # noqa: F401

import qinductor
from qinductor import SpikeSchedule
from qinductor.spike import steps

# ruff: noqa: F811


def by_blocks(pipeline, schedule, **options):
    pipeline.transformer.compile_repeated_blocks(backend="qinductor", options=options)
    schedule.attach(pipeline)


def in_place(pipeline, schedule, **options):
    schedule.attach(pipeline)
    pipeline.transformer.compile(backend="qinductor", fullgraph=True, options=options)


def wrapped(pipeline, schedule, **options):
    schedule.attach(pipeline)
    pipeline.transformer = torch.compile(
        pipeline.transformer, backend="qinductor", fullgraph=True, options=options
    )


def wrapped_first(pipeline, schedule, **options):
    pipeline.transformer = torch.compile(
        pipeline.transformer, backend="qinductor", fullgraph=True, options=options
    )
    SpikeSchedule(0).attach(pipeline)
    schedule.attach(pipeline)


@pytest.mark.parametrize(
    ("prepare", "graphs"), [(by_blocks, 3), (in_place, 1), (wrapped, 1), (wrapped_first, 1)]
)
def test_a_pipeline_is_followed_however_it_is_compiled(variants, prepare, graphs):
    pipeline, schedule = tiny_pipeline(), SpikeSchedule()
    prepare(pipeline, schedule, scheme="none", min_features=0)
    for _ in range(2):
        generate(pipeline, steps=4, negative_prompt="a", true_cfg_scale=2.0)
        assert kinds(variants) == "".join(kind * 2 * graphs for kind in "ddsr")
    assert qinductor.report().graphs == graphs  # the two single blocks' inputs differ in strides


@pytest.mark.gpu
def test_a_pipeline_draws_nearly_the_same_image():
    pipeline = tiny_pipeline().to(DEVICE, torch.bfloat16)
    reference, schedule = copy.deepcopy(pipeline), SpikeSchedule(tau=0, cap_pct=1, cache=False)
    by_blocks(pipeline, schedule, scheme="none", min_features=0)
    expected = generate(reference, 48, 4)
    widest = generate(pipeline, 48, 4)
    schedule.cap_pct, schedule.cache = 0.45, True
    assert 20 < sqnr(generate(pipeline, 48, 4), expected) < sqnr(widest, expected) > 38
    assert fusions()["spike attention"] == qinductor.report().graphs == 3


class Spy(torch.nn.Module):
    """Notes the step that each call is in."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x, timestep=None, encoder_hidden_states=None):
        if x is None:
            raise KeyboardInterrupt
        self.seen.append(step := steps.current())
        if step:
            step.took_effect = True
        return x


class Pipeline:
    """Runs the last four of ten steps. Each is interrupted once."""

    def __init__(self, unet, scheduler="EulerDiscreteScheduler"):
        self.unet, self.scheduler = unet, getattr(diffusers, scheduler)()

    def __call__(self, **prompt):
        self.scheduler.set_timesteps(10)
        getattr(self.scheduler, "set_begin_index", int)(6)
        self.unet.seen.clear()
        x = torch.zeros(1)
        for timestep in self.scheduler.timesteps[6:]:
            with pytest.raises(KeyboardInterrupt):
                self.unet(None, timestep, **prompt)
            assert steps.current() is None
            self.scheduler.step(self.unet(x, timestep, **prompt), timestep, x)
        return [step and step.selection for step in self.unet.seen]


@pytest.mark.parametrize(("name", "text"), [("FluxSpy", (7, 0)), ("WanSpy", (0, 0)), ("Unheard", (7, 32))])
@pytest.mark.parametrize("scheduler", ["DDIMScheduler", "EulerDiscreteScheduler"])
def test_a_run_is_counted_from_its_start_by_the_pipeline_that_calls(scheduler, name, text):
    model, prompt = type(name, (Spy,), {})(), {"encoder_hidden_states": torch.zeros(1, 7, 4)}
    schedule = SpikeSchedule().attach(Pipeline(model))
    assert Pipeline(model, scheduler)(**prompt) == [None, None, *[(0.99, 0, 1, *text)] * 2]
    model.seen.clear()
    assert Pipeline(copy.deepcopy(model))(**prompt) == [None] * 4
    schedule.detach()
    assert Pipeline(model)(**prompt) == [None] * 4


def test_a_schedule_tells_what_it_cannot_follow():
    first, second, schedule = Pipeline(Spy()), Pipeline(Spy()), SpikeSchedule()
    schedule.attach(first, text_tokens=(0, 9)).attach(second)
    assert first()[-1] == (0.99, 0, 1, 0, 9)
    with pytest.warns(qinductor.QinductorWarning, match="finds no prompt"):
        second()
    with pytest.warns(qinductor.QinductorWarning, match="no step of a pipeline's run"):
        first.unet(torch.zeros(1))


def test_a_pipeline_that_never_steps_its_scheduler_is_warned_of_and_left_exact():
    class StepsCopies(Pipeline):
        def __call__(self):
            self.scheduler.set_timesteps(3)
            for timestep in self.scheduler.timesteps.repeat_interleave(2):  # two guidance branches
                self.unet(torch.zeros(1), timestep)
            return [step is not None for step in self.unet.seen]

    SpikeSchedule(0).attach(pipeline := StepsCopies(Spy()), text_tokens=(0, 0))
    with pytest.warns(qinductor.QinductorWarning, match="has taken no step"):
        assert pipeline() == [True] * 2 + [False] * 4


@pytest.mark.parametrize(("name", "is_sparse"), [("FluxSpy", False), ("WanSpy", True)])
def test_text_that_context_parallelism_spreads_is_not_dropped(name, is_sparse):
    model = type(name, (Spy,), {})()
    model._parallel_config = diffusers.ParallelConfig(diffusers.ContextParallelConfig(ulysses_degree=2))
    SpikeSchedule(0).attach(pipeline := Pipeline(model))
    with contextlib.nullcontext() if is_sparse else pytest.warns(match="context parallelism"):
        selections = pipeline(encoder_hidden_states=torch.zeros(1, 7, 4))
    assert [*map(bool, selections)] == [is_sparse] * 4
    assert all(step.caches for step in model.seen)
