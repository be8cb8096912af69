"""Hand an op's choices to Inductor's autotuner."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch

from qinductor import _torch, hardware
from qinductor._torch import V, ir
from qinductor.lowerings import choices as chosen
from qinductor.lowerings import verify
from qinductor.lowerings.buffers import as_integers, hint
from qinductor.reporting import QinductorError

# Roughly the milliseconds that a server's CPU spends on each kind of launch.
TRITON_LAUNCH, CUDA_LAUNCH, TMA_LAUNCH, LIBRARY_LAUNCH = 0.016, 0.020, 0.035, 0.045


class Choice(NamedTuple):
    """One of Inductor's choices, which is made only if it is timed or has won."""

    make: Callable[[], Any]
    launch_ms: float


class _WrongResult(Exception):
    """Of one kernel, or of all that were offered."""


Choices = dict[str, Choice]  # by their descriptions in the report

# The winner for each problem. A model poses each one dozens of times, and even a choice whose timing
# Inductor has cached must be rendered and imported. An empty name says that all failed their check.
_winners: dict[Hashable, str] = {}


def triton_choice(
    template: Any, inputs: Sequence[Any], layout: Any, mutated: int = 0, tma: bool = False, **constants: Any
) -> Choice:
    """The kernel writes the first ``mutated`` of its inputs."""
    nodes = {"input_nodes": inputs, "layout": layout, "mutated_inputs": inputs[:mutated] or None}
    return Choice(partial(template.generate, **nodes, **constants), TMA_LAUNCH if tma else TRITON_LAUNCH)


def select(
    name: str,
    variant: str,
    choices: Choices,
    inputs: Sequence[Any],
    layout: Any,
    oracle: verify.Oracle | None = None,
    examples: verify.Examples | None = None,
) -> tuple[Any, str]:
    """The fastest choice's output and description.

    ``variant`` tells apart the calls whose operands are alike. ``examples`` make the inputs, by position,
    that noise cannot stand for. Only the CUDA kernels, which are Hopper's alone, may lack an ``oracle``.
    """
    if _torch.inductor_config.cpp_wrapper:
        raise QinductorError("qinductor: its kernels are launched from Python. Turn `cpp_wrapper` off.")
    checks = _checks_kernels(layout.device)
    layouts = *(x.get_layout() for x in inputs), layout
    timed_as = f"qinductor_{name}" + "_launched" * (not _torch.inductor_config.triton.cudagraphs)
    problem = timed_as, variant, layout.device, checks, *choices, *map(_geometry, layouts)
    timed = [_winners[problem]] if problem in _winners else list(choices)
    makers = {**dict.fromkeys(range(len(inputs)), _one_example_a_buffer()), **(examples or {})}

    def check(made: Sequence[Any], at: int) -> None:
        if not (checks and oracle) or problem in _winners:
            return
        try:
            fault = verify.fault(made[at], inputs, layout, examples or {}, oracle)
        except torch.OutOfMemoryError:
            chosen.warn(f"there was no memory to check {name} on {timed[at]}")
        else:
            if fault:
                raise _WrongResult(f"{name} on {timed.pop(at)} is dropped: {fault}")

    while any(timed):
        made = [_make(choices[description], layout.dtype) for description in timed]
        try:
            output, at = _torch.autotune(
                timed_as, made, inputs, as_integers(layout), makers, partial(check, made)
            )
        except _WrongResult as wrong:
            chosen.warn(f"{wrong}. Please report this, with the output of `qinductor doctor --check`.")
        else:
            _winners[problem] = timed[at]
            return sealed(output), timed[at]
    _winners[problem] = ""
    raise _WrongResult


def lowering(*ops: Any) -> Callable[[Callable[..., Any]], None]:
    """Register a function that lowers ops with ``select``. Without a right kernel they run as defined."""

    def register(lower: Callable[..., Any]) -> None:
        def lower_or_define(*args: Any, **kwargs: Any) -> Any:
            node = V.graph.current_node
            if not node.meta.get("runs_eagerly"):
                try:
                    return lower(*args, **kwargs)
                except _WrongResult:
                    site, choice = (
                        _torch.bound_arguments(node)["site"],
                        "PyTorch definition: no kernel passed its check",
                    )
                    chosen.record(site, lower.__name__, "", _torch.traced_sizes(), choice, inlined=True)
            return _torch.fallback_handler(node.target, add_to_fallback_set=False)(*args, **kwargs)

        _torch.register_lowering([*ops], type_promotion_kind=None)(lower_or_define)

    return register


def _checks_kernels(device: torch.device) -> bool:
    wanted = getattr(_torch.inductor_config.post_grad_custom_pre_pass, "check_kernels", None)
    return hardware.target_of(device).is_untried if wanted is None else bool(wanted)


def remembered(problem: Hashable, find_winner: Callable[[], str]) -> str:
    """For a problem whose operands must be made before ``select`` could recognise it."""
    problem = (problem, _torch.inductor_config.triton.cudagraphs)
    if problem not in _winners:
        _winners[problem] = find_winner()
    return _winners[problem]


def _make(choice: Choice, dtype: torch.dtype) -> Any:
    """A launch that outlasts its kernel idles the GPU, unless earlier work is queued. So half counts."""
    made, launch = choice.make(), 0 if _torch.inductor_config.triton.cudagraphs else choice.launch_ms
    benchmark = made.benchmark

    def with_launch(*inputs: torch.Tensor, out: torch.Tensor) -> float:
        kernel = benchmark(*inputs, out=out.view(dtype))  # which undoes `as_integers`
        return kernel + max(launch - kernel, 0) / 2

    made.benchmark = with_launch
    return made


def sealed(output: Any) -> Any:
    """Keep Inductor from fusing later code into a kernel, which has no ``store_output`` to receive it."""
    V.graph.no_fuse_buffer_names.add(output.get_name())
    return output


def _geometry(layout: Any) -> Hashable:
    dims = zip(layout.size, layout.stride, strict=True)
    return layout.dtype, *((hint(size), hint(stride)) for size, stride in dims if size != 1)


def _one_example_a_buffer() -> Callable[[Any], torch.Tensor]:
    """The autotuner asks for the whole buffer again for each of its views."""
    made: WeakValueDictionary[str, torch.Tensor] = WeakValueDictionary()

    def example(node: Any) -> torch.Tensor:
        found = made.get(name := node.get_name())
        made[name] = found = _example(node) if found is None else found
        return found

    return example


def _example(node: Any) -> torch.Tensor:
    """The autotuner would fill integers with zeros, which tensor cores multiply faster than real data."""
    dtype = node.get_dtype()
    if dtype.itemsize > 1 or dtype == torch.bool:
        return _torch.example_tensor(node)
    buffer = node.unwrap_view() if isinstance(node, ir.BaseView) else node
    codes = _torch.example_tensor(as_integers(buffer.get_layout()))
    codes.random_(-63, 64, generator=torch.Generator(codes.device).manual_seed(0))
    if dtype.is_floating_point:
        codes.bitwise_and_(~0x40).bitwise_or_(0x20)  # finite in every format
    return codes.view(dtype)
