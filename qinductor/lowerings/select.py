"""Prepare a kernel's operands, and hand its choices to Inductor's autotuner."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import sympy
import torch

from qinductor import _torch
from qinductor._torch import V, ir
from qinductor.reporting import QinductorError

# Roughly the milliseconds that a server's CPU spends on each kind of launch.
TRITON_LAUNCH, CUDA_LAUNCH, TMA_LAUNCH, LIBRARY_LAUNCH = 0.016, 0.020, 0.035, 0.045


class Choice(NamedTuple):
    """One of Inductor's choices, which is made only if it is timed or has won."""

    make: Callable[[], Any]
    launch_ms: float


Choices = dict[str, Choice]  # by their descriptions in the report

# The winner for each problem. A model poses each one dozens of times, and even a candidate whose timing
# Inductor has cached must be rendered and imported.
_winners: dict[Hashable, str] = {}


def hint(size: Any) -> int:
    """A size as it is in the call being compiled. Adds no guard."""
    return V.graph.sizevars.optimization_hint(size)


def _realized(x: Any) -> Any:
    """A template takes a pointer's type from the buffer, so a view of another type must be a tensor too."""
    x = ir.ExternKernel.realize_input(x)
    if x.get_dtype() == V.graph.get_dtype(x.get_name()):
        return x
    return ir.ExternKernel.realize_input(
        ir.FallbackKernel.create(torch.ops.aten.view.dtype, x, x.get_dtype())
    )


def in_memory(x: Any) -> Any:
    """An operand with fixed strides whose rows load well: it is copied only if its columns lie apart."""
    x = _realized(x)
    flexible = isinstance(x.get_layout(), ir.FlexibleLayout)
    if flexible or (x.get_size()[-1] != 1 and x.get_stride()[-1] not in (0, 1, 2)):
        return dense(x)
    return x


def dense(x: Any) -> Any:
    """An operand that is contiguous and aligned, as TMA and libraries need."""
    x = _realized(x)
    if not _starts_aligned(x):
        x = ir.ExternKernel.copy_input(x)
    strides = ir.FlexibleLayout.contiguous_strides(x.get_size())
    x = ir.ExternKernel.realize_input(ir.ExternKernel.require_exact_strides(x, strides))
    ir.as_storage_and_layout(x, freeze=True)
    return x


def _starts_aligned(x: Any) -> bool:
    offset = x.get_layout().offset * x.get_dtype().itemsize
    return x.get_name() not in V.graph.unaligned_buffers and V.graph.sizevars.statically_known_multiple_of(
        offset, 16
    )


def has_aligned_rows(x: Any) -> bool:
    """Whether an operand in memory can be loaded 16 bytes at a time, or has one value a row."""
    *leading, (width, step) = [(1, 1), *zip(x.get_size(), x.get_stride(), strict=True)]
    strides = (_torch.Mod(stride, 8) for size, stride in leading if size != 1)
    aligned = (V.graph.sizevars.guard_or_false(sympy.Eq(rest, 0)) for rest in strides)
    return bool(width == 1 or (step == 1 and _starts_aligned(x) and all(aligned)))


def aligned(x: Any) -> Any:
    x = in_memory(x)
    return x if has_aligned_rows(x) else dense(x)


def contiguous_layout(device: torch.device, dtype: torch.dtype, sizes: Sequence[Any]) -> Any:
    return ir.FixedLayout(device, dtype, list(sizes), ir.FlexibleLayout.contiguous_strides(sizes))


def scratch(layout: Any) -> Any:
    """A new buffer, for a kernel to write as a mutated input."""
    box = _torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device=layout.device)
    return ir.ExternKernel.realize_input(box)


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
    examples: Mapping[int, Callable[[Any], torch.Tensor]] | None = None,
) -> tuple[Any, str]:
    """The fastest choice's output and description.

    ``variant`` tells apart the calls whose operands are alike. ``examples`` make the inputs, by position,
    that noise cannot stand for.
    """
    if _torch.inductor_config.cpp_wrapper:
        raise QinductorError("qinductor: its kernels are launched from Python. Turn `cpp_wrapper` off.")
    if not _torch.inductor_config.triton.cudagraphs:
        name += "_launched"
    layouts = *(x.get_layout() for x in inputs), layout
    problem = name, variant, layout.device, *choices, *map(_geometry, layouts)
    timed = [_winners[problem]] if problem in _winners else list(choices)
    made = [_make(choices[description], layout.dtype) for description in timed]
    makers = {**dict.fromkeys(range(len(inputs)), _one_example_a_buffer()), **(examples or {})}
    output, winner = _torch.autotune(f"qinductor_{name}", made, inputs, _as_integers(layout), makers)
    _winners[problem] = timed[winner]
    return sealed(output), timed[winner]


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
        kernel = benchmark(*inputs, out=out.view(dtype))  # which undoes `_as_integers`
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


def _as_integers(layout: Any) -> Any:
    """Inductor would make an example in FP8 from one in float16, at three times its memory."""
    if layout.dtype.itemsize > 1:
        return layout
    return ir.FixedLayout(layout.device, torch.int8, layout.size, layout.stride, layout.offset)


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
    codes = _torch.example_tensor(_as_integers(buffer.get_layout()))
    codes.random_(-63, 64, generator=torch.Generator(codes.device).manual_seed(0))
    if dtype.is_floating_point:
        codes.bitwise_and_(~0x40).bitwise_or_(0x20)  # finite in every format
    return codes.view(dtype)
