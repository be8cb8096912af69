"""The object that decides what each step does, and owns the cache."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from qinductor import reporting
from qinductor.ops.key_blocks import Selection
from qinductor.spike import pipelines, steps
from qinductor.spike.steps import Budget, Outputs, Step

_NO_EFFECT = (
    "the spike schedule has no effect: this step ran no self-attention that it can take. The model must be "
    'compiled with `backend="qinductor"` and call torch\'s scaled_dot_product_attention. '
    "`print(qinductor.report())` tells why a call was left exact."
)
_SKIPPED = (
    "a step ran more or fewer layers than the one before. The step cache knows layers by their order, so "
    "unless only the last ones differ, some reused the wrong attention. Set the schedule's `cache` to False."
)
_FULL = (
    "the step cache is full, so some layers compute their attention in every step. By default it may take a "
    "quarter of the card's memory; the schedule's `cache_gib` changes that."
)
_RANGES: dict[str, tuple[str, Callable[[float], bool]]] = {
    **dict.fromkeys(("switch_pct", "tau"), ("a fraction, at least 0 and at most 1", lambda x: 0 <= x <= 1)),
    **dict.fromkeys(("cap_pct", "coverage"), ("a fraction, above 0 and at most 1", lambda x: 0 < x <= 1)),
    "cache_gib": ("a number of GiB, 0 or more", lambda x: x >= 0),
}


@dataclass
class _Run:
    """The cache is by branch and by the number of the call within the step, and then by layer."""

    steps: int
    index: int = -1
    calls: Counter[Hashable] = field(default_factory=Counter)
    reusable: dict[Hashable, dict[int, Outputs]] = field(default_factory=dict)
    for_next: dict[Hashable, dict[int, Outputs]] = field(default_factory=dict)

    def move_to(self, index: int) -> None:
        if index != self.index:
            self.reusable = self.for_next if index == self.index + 1 else {}
            self.index, self.calls, self.for_next = index, Counter(), {}


@dataclass(eq=False, slots=True)
class SpikeSchedule:
    """Makes self-attention cheaper in the later steps of a run. It changes results.

    Steps are dense until ``switch_pct`` of the run. After that, with ``spike``, each block of 128 queries
    keeps the best blocks of keys until they hold ``coverage`` of its softmax, and at most ``cap_pct`` of all.
    Given ``tau``, it keeps those whose share is at least ``tau`` times the largest. With ``cache``,
    every other one of those steps reuses the step before's attention, as far as it fits ``cache_gib``.
    All of these may be changed at any time, and nothing is compiled again.
    """

    switch_pct: float = 0.5
    tau: float | None = None
    cap_pct: float = 1.0
    spike: bool = True
    cache: bool = True
    coverage: float = field(default=0.99, kw_only=True)
    cache_gib: float | None = field(default=None, kw_only=True)
    _run: _Run | None = field(default=None, init=False, repr=False)
    _hooks: list[Any] = field(default_factory=list, init=False, repr=False)
    _warnings: set[str] = field(default_factory=set, init=False, repr=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("spike", "cache") and not isinstance(value, bool):
            raise ValueError(f"qinductor: {name}={value!r}: must be True or False")
        if name in _RANGES and not (value is None and name in ("tau", "cache_gib")):
            allowed, is_within = _RANGES[name]
            if not isinstance(value, Real) or isinstance(value, bool) or not is_within(float(value)):
                raise ValueError(f"qinductor: {name}={value!r}: must be {allowed}")
            value = float(value)
        object.__setattr__(self, name, value)

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        """A schedule that was pickled before a setting existed gets its default."""
        SpikeSchedule.__init__(self)
        for name, value in state[1].items():
            setattr(self, name, value)

    def attach(self, pipeline: Any, *, text_tokens: tuple[int, int] | None = None) -> "SpikeSchedule":
        """Follow the runs of a diffusers pipeline's model, in place of any other schedule.

        ``text_tokens`` is as for ``step``. By default it is found from the model and its prompt.
        """
        self._hooks += pipelines.follow(
            pipeline, self, None if text_tokens is None else _two_counts(text_tokens)
        )
        return self

    def detach(self) -> None:
        """Leave the pipelines as they were, and free the cache."""
        while self._hooks:
            self._hooks.pop().remove()
        self._run = None

    def start(self, steps: int) -> None:
        """Begin a run of so many steps, with an empty cache. An attached schedule does that itself."""
        if not _is_count(steps) or not steps:
            raise ValueError(f"qinductor: steps={steps!r}: must be a whole number, 1 or more")
        self._run = _Run(steps)

    @contextmanager
    def step(
        self, index: int, *, text_tokens: tuple[int, int] = (0, 0), branch: Hashable = None
    ) -> Iterator[None]:
        """A context for calling the model in step ``index`` of the run, counted from 0.

        ``text_tokens`` tells how many of the first and of the last tokens of self-attention are always kept.
        Guidance branches are told apart by their order within a step; if that varies, name each ``branch``.
        """
        token = steps.CURRENT.set(step := self._begin_call(index, text_tokens, branch))
        try:
            yield
        finally:
            steps.CURRENT.reset(token)
        self._end_call(step)

    @property
    def cache_bytes(self) -> int:
        """The memory that the cache holds now."""
        calls = [*self._run.reusable.values(), *self._run.for_next.values()] if self._run else []
        return sum(x.nbytes for layers in calls for outputs in layers.values() for x in outputs.tensors)

    def _begin_call(self, index: int, text_tokens: tuple[int, int], branch: Hashable) -> Step:
        run = self._run
        if run is None:
            raise ValueError("qinductor: call the schedule's `start(steps)` before its `step`")
        if not _is_count(index) or index >= run.steps:
            raise ValueError(f"qinductor: index={index!r}: the run has the steps 0 to {run.steps - 1}")
        text_tokens = _two_counts(text_tokens)
        run.move_to(index)
        call = (branch, run.calls[branch])
        run.calls[branch] += 1

        late = index - math.ceil(round(self.switch_pct * run.steps, 9))
        coverage = self.coverage if self.tau is None else 1.0
        selection = (
            Selection(coverage, self.tau or 0.0, self.cap_pct, *text_tokens)
            if self.spike and late >= 0
            else None
        )
        caches = self.cache and bool(late >= 0)
        earlier = run.reusable.pop(call, {})
        reusable = earlier if caches and late % 2 else {}
        keeps = caches and late % 2 == 0 and index + 1 < run.steps
        for_next = run.for_next.setdefault(call, {}) if keeps else None
        budget = Budget(self.cache_gib, self.cache_bytes)
        return Step(selection, caches, reusable, for_next, budget, expected_turns=len(reusable))

    def _end_call(self, step: Step) -> None:
        if (step.selection or step.caches) and not step.took_effect:
            self._warn(_NO_EFFECT)
        elif step.turns and step.expected_turns not in (0, step.turns):
            self._warn(_SKIPPED)
        if step.budget.has_refused:
            self._warn(_FULL)

    def _warn(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            reporting.warn_now(message)


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def _two_counts(text_tokens: Any) -> tuple[int, int]:
    if not isinstance(text_tokens, tuple | list) or [*map(_is_count, text_tokens)] != [True, True]:
        raise ValueError(f"qinductor: text_tokens={text_tokens!r}: must be two counts, (first, last)")
    return int(text_tokens[0]), int(text_tokens[1])
