"""Lower ``scaled_mm``."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from qinductor import _torch, hardware
from qinductor.lowerings import choices, hopper, library, prepare, ranges, verify
from qinductor.lowerings.buffers import aligned, contiguous_layout, dense, hint
from qinductor.lowerings.operands import lay_out_operands
from qinductor.lowerings.select import (
    LIBRARY_LAUNCH,
    Choice,
    Choices,
    lowering,
    remembered,
    select,
    triton_choice,
)
from qinductor.lowerings.stacks import stacked_mm, starts_of
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.packing import Packing
from qinductor.templates import gemm
from qinductor.templates.tiles import Pin

# What the kernel for any number of rows is chosen for, unless the graph is compiled at more.
_TYPICAL_ROWS = 4096
# On an H100 these beat the CUDA GEMM on no INT8 layer of nine models, and they take the longest to compile.
_OUTRUN_BY_CUDA = ("triton tma", "torch._int_mm")
# The most memory for the rows of a static proxy. Those of a very wide layer fill the card long before.
_PROXY_BYTES = 128 << 20
# The most memory that a library's product may take beside the result, where a template needs none.
SPARE_BYTES = 128 << 20
# The pass after a library GEMM runs neither.
_MIX_COLUMNS = (prims.glu, prims.low_rank)
_EXTRAS = ("W_BLOCKS", "X_GROUPS", "W_OFFSETS", "W_TABLE")


@dataclass(frozen=True)
class _Gemm:
    """One call, with its operands laid out as the kernels need them."""

    x: Any
    ws: list[Any]  # several if they are a stack
    extras: dict[str, Any]  # group scales and the like, by their names in the templates
    packing: str
    operands: list[Any]
    recipe: str
    layout: Any
    fast_accum: bool
    problem: gemm.Problem
    into: Any = None  # the result of another kernel, which this one writes for the rows that it serves

    @property
    def inputs(self) -> list[Any]:
        return [self.x, *self.ws, *self.extras.values(), *self.operands]

    @property
    def target(self) -> hardware.Target:
        return hardware.target_of(self.layout.device)

    @property
    def rows(self) -> Any:
        return math.prod(self.layout.size[:-1])

    @property
    def weight_only(self) -> bool:
        return self.problem.x_bytes > 1

    @property
    def is_int8(self) -> bool:
        return bool(self.x.get_dtype() == torch.int8)

    @property
    def pin(self) -> Pin:
        return Pin() if self.weight_only or self.packing else prepare.current().pins.of(self.x.get_dtype())

    @property
    def variant(self) -> str:
        """What tells two calls apart whose operands are alike."""
        return f"{self.recipe} {self.fast_accum} {self.packing} {list(self.extras)}"

    @property
    def rounding_recipe(self) -> recipes.Call:
        """The recipe as every kernel runs it. The CUDA GEMM and cuBLAS cannot but round after ``rescale``."""
        recipe = recipes.decode([fused.PRODUCT, *self.operands], self.recipe)
        return recipes.with_rounding(recipe, self.layout.dtype)

    def constants(self) -> dict[str, Any]:
        """What the GEMM's kernels and the pass after a library GEMM have in common."""
        return {"call_sizes": [self.rows, self.problem.n], "PTX": bool(self.target.sm)}

    def select(self, offered: Choices, name: str = "scaled_mm") -> tuple[Any, str]:
        scales = *recipes.rescale_operands(self.rounding_recipe)[:2], *map(self.extras.get, _EXTRAS[:2])
        oracle = verify.Oracle(self._compare, scales)
        return select(name, self.variant, offered, self.inputs, self.layout, oracle)

    def _compare(self, value: verify.Values, out: torch.Tensor) -> tuple[list[Any], list[Any]]:
        actual = out if self.into is None else value(self.into)
        sample = verify.Sample.of_rows(actual)
        (_, *operands), recipe = sample.of_call([fused.PRODUCT, *map(value, self.operands)], self.recipe)
        w_blocks, x_groups, *rest = (value(self.extras.get(name)) for name in _EXTRAS)
        x, w = sample(value(self.x)), fused.stack([*map(value, self.ws)])
        settings = recipe, actual.dtype, self.fast_accum, 0, w_blocks, sample(x_groups), self.packing, *rest
        return [sample(actual)], [fused.scaled_mm(x, w, operands, *settings)]

    def proxy(self, rows: int) -> "_Gemm":
        """The same call on a static number of rows, in buffers that only the autotuner fills."""
        proxy = partial(ranges.proxy, leading=self.layout.size[:-1], rows=rows)
        recipe = recipes.decode([fused.PRODUCT, *self.operands], self.recipe)
        recipe = recipes.bypassing(recipe, (prims.join, prims.gather))  # one plain operand costs alike
        (_, *operands), text = recipes.encode(recipe)
        by_column = [id(call.args[2]) for call in recipes.calls(recipe) if call.prim is prims.low_rank]
        return replace(
            self,
            x=proxy(self.x),
            extras={name: proxy(x) if name == "X_GROUPS" else x for name, x in self.extras.items()},
            operands=[x if id(x) in by_column else proxy(x) for x in operands],
            recipe=text,
            layout=contiguous_layout(self.layout.device, self.layout.dtype, [rows, self.layout.size[-1]]),
        )


@lowering(fused.scaled_mm, stacked_mm)
def scaled_mm(
    x: Any,
    w: Any,
    operands: list[Any],
    recipe: str,
    dtype: torch.dtype,
    fast_accum: bool,
    site: int,
    w_blocks: Any = None,
    x_groups: Any = None,
    packing: str = "",
    w_offsets: Any = None,
    w_table: Any = None,
) -> Any:
    x, ws = dense(x), [*map(dense, w if isinstance(w, Sequence) else [w])]
    named = zip(_EXTRAS, (w_blocks, x_groups, w_offsets, w_table), strict=True)
    extras = {name: dense(extra) for name, extra in named if extra is not None}
    operands, residual_bytes = lay_out_operands(operands, recipe)
    n, k, codes = sum(int(w.get_size()[0]) for w in ws), int(ws[0].get_size()[1]), ws[0].get_dtype()
    layout = contiguous_layout(x.get_device(), dtype, [*x.get_size()[:-1], fused.output_width(n, recipe)])
    problem = gemm.Problem(
        hint(math.prod(layout.size[:-1])),
        n,
        Packing.parse(packing).width if packing else k,
        dtype,
        promoted=bool(extras) or fused.promotes_sums(codes, fast_accum),
        residual_bytes=residual_bytes,
        x_bytes=x.get_dtype().itemsize,
        blocks=bool(extras) and not packing,
        packed=bool(packing),
        starts=starts_of(ws),
    )
    call = _Gemm(x, ws, extras, packing, operands, recipe, layout, fast_accum, problem)

    declined = None if call.weight_only else call.target.why_no_triton_gemm(codes)
    if any(prim.by_head for prim in recipes.prims_in(recipe)):  # whoever emitted it has asked that GEMM
        call = replace(call, operands=[*map(aligned, operands)])
        output, winner = call.select(hopper.gemm_choices(call.inputs, recipe, layout, problem.starts))
    elif declined:
        output, winner = call.select(_library(call))
        winner += f": {declined}"
    elif call.pin or packing:
        output, winner = call.select(_templates(call))
    elif sympy.sympify(call.rows).free_symbols:
        output, winner = _select_for_each_range(call)
    else:
        output, winner = call.select(_worth_timing(call))
    winner = f"{winner}, weight-only" if call.weight_only else winner
    fallback = declined and f"scaled_mm runs on a library GEMM: {declined}"
    choices.record(site, "scaled_mm", recipe, layout.size, winner, fallback)
    return output


def _given(operands: tuple[Any, ...]) -> list[Any]:
    return [operand for operand in operands if operand is not None]


def _select_for_each_range(call: _Gemm) -> tuple[Any, str]:
    """Kernels that write one result, of which each call launches one. A guard would cost a graph for each."""
    spans = ranges.reachable(call.rows, gemm.row_limits(call.target, call.problem))
    compiled = 0 if free_unbacked_symbols(call.rows) else call.problem.m
    sizes = [span.up_to or max(compiled, _TYPICAL_ROWS) for span in spans]
    calls = [replace(call, problem=replace(call.problem, m=m)) for m in sizes]
    winners = [_winner(own, [*_worth_timing(own, own is calls[0])], compiled) for own in calls]

    output, parts = None, []
    for at, span in ranges.launches(spans, winners).items():
        own, winner = replace(calls[at], into=output and dense(output)), winners[at]
        with _torch.launched_between(call.rows, *span):
            result, _ = own.select({winner: _candidates(own, not at)[winner]})
        if at:
            _torch.write_into(result, own.into)
        output = output or result
        parts.append(f"up to {span.up_to} rows {winner}" if at else winner)
    return output, "; ".join(parts)


def _winner(call: _Gemm, timed: list[str], compiled: int) -> str:
    """The fastest of some candidates on ``call.problem.m`` rows, in a graph that is compiled at others."""
    problem = call.problem
    row_bytes = problem.k * problem.x_bytes + problem.n * (problem.output.itemsize + problem.residual_bytes)
    rows = min(problem.m, max(_PROXY_BYTES // row_bytes, compiled, 2))

    def find_winner() -> str:
        proxy = call.proxy(rows)
        offered = _templates(proxy) | _candidates(proxy)  # the CUDA GEMM may take only the proxy
        return proxy.select({name: offered[name] for name in timed}, f"scaled_mm_at_{problem.m}")[1]

    kinds = (call.variant, call.layout.device, *(x.get_dtype() for x in call.inputs))
    return remembered((problem, rows, kinds, *timed), find_winner) if timed[1:] else timed[0]


def _worth_timing(call: _Gemm, makes_result: bool = True) -> Choices:
    found = _candidates(call, makes_result)
    if call.is_int8 and any(name.startswith("cuda") for name in found):
        return {name: choice for name, choice in found.items() if not name.startswith(_OUTRUN_BY_CUDA)}
    return found


def _candidates(call: _Gemm, makes_result: bool = True) -> Choices:
    """The likeliest winner comes first. A kernel for a lower range of rows writes another's result."""
    if call.weight_only:
        return _templates(call) if call.problem.m <= gemm.SMALL_M else _library(call)
    suits = call.problem.m > gemm.SMALL_M and not call.problem.promoted and prepare.current().cuda_ops
    arguments = call.inputs, call.recipe, call.layout, call.problem.starts
    cuda = hopper.gemm_choices(*arguments) if suits and hopper.accepts(*arguments) else {}
    if cuda and recipes.has(call.rounding_recipe, (prims.gelu, *_MIX_COLUMNS)):
        return cuda  # in these, NVRTC's code and Triton's differ in their last bits
    theirs = _library(call) if _library_suits(call, makes_result) else {}
    if call.is_int8:
        return cuda | _templates(call) | theirs
    # cuBLAS picks a tile for each size, but needs a pass for any primitive after `rescale`.
    first = cuda | theirs if call.problem.residual_bytes else theirs | cuda
    return first | _templates(call)


def _templates(call: _Gemm) -> Choices:
    written = _given((call.into,))
    layout = contiguous_layout(call.layout.device, call.layout.dtype, [0]) if written else call.layout
    return {
        str(config): triton_choice(
            config.template,
            [*written, *call.inputs],
            layout,
            mutated=len(written),
            tma=bool(config.programs),
            OVERWRITES=bool(written),
            RECIPE=repr(recipes.encode(call.rounding_recipe)[1]),
            K=call.problem.k,
            STARTS=call.problem.starts,
            ACC_TYPE="tl.int32" if call.is_int8 else "tl.float32",
            FAST_ACCUM=call.problem.blocks or not fused.promotes_sums(call.x.get_dtype(), call.fast_accum),
            WEIGHT_ONLY=call.weight_only,
            EXTRAS=repr(" ".join(call.extras)),
            PACKING=repr(astuple(Packing.parse(call.packing))) if call.packing else None,
            **call.constants(),
            **config.constants(),
        )
        for config in gemm.candidates(call.target, call.problem, call.pin)
    }


class _LibraryCall(NamedTuple):
    name: str
    bind: Callable[[Any], Any]  # to the layout of its product
    dtype: torch.dtype  # of its product
    rest: recipes.Recipe  # the primitives that are left for a pass over the product


def _library_call(call: _Gemm) -> _LibraryCall | None:
    x, w, problem, recipe = call.x, call.ws[0], call.problem, call.rounding_recipe
    if problem.starts or recipes.has(recipe, _MIX_COLUMNS):
        return None
    row_scales, column_scales, bias = recipes.rescale_operands(recipe)
    dtype = x.get_dtype() if call.weight_only else call.layout.dtype
    # A library adds a bias only in the type of its product.
    biases = [bias] if bias is not None and bias.get_dtype() == dtype else []
    rest = recipes.without_scales(recipe, None if biases else bias)
    if call.weight_only:
        scales = [*call.extras.values(), *_given((column_scales,))]
        bind = partial(library.decoded_mm.bind, [x, w, *scales, *biases], scaled=bool(scales))
        return _LibraryCall("decode + torch.mm", bind, dtype, rest)
    if problem.blocks or not library.accepts(call.target, w.get_dtype(), problem.n, problem.k, dtype):
        return None
    if call.is_int8:
        return _LibraryCall("torch._int_mm", partial(library.int8_mm.bind, [x, w]), torch.int32, recipe)
    inputs = [x, w, row_scales, column_scales, *biases]
    bind = partial(library.fp8_mm.bind, inputs, fast_accum=call.fast_accum)
    return _LibraryCall("torch._scaled_mm", bind, dtype, rest)


def _library_suits(call: _Gemm, makes_result: bool) -> bool:
    """Whether a library rounds where the templates do, and needs little more memory."""
    found = _library_call(call)
    if found is None or found.rest is fused.PRODUCT:
        return found is not None
    if not makes_result:
        return False  # its product would be allocated for the higher ranges' rows too
    adds_bias_late = not call.is_int8 and any(c.prim is prims.rescale for c in recipes.calls(found.rest))
    return not adds_bias_late and call.problem.m * call.problem.n * found.dtype.itemsize <= SPARE_BYTES


def _library(call: _Gemm) -> Choices:
    found = _library_call(call)
    if found is None:
        return {}
    (_, *operands), text = recipes.encode(found.rest)
    finished = found.rest is fused.PRODUCT and found.dtype == call.layout.dtype

    def make_pass(product: Any) -> Any:
        constants = {"RECIPE": repr(text), **call.constants(), **gemm.EPILOGUE_TILE}
        return gemm.EPILOGUE.generate(input_nodes=[product, *operands], layout=call.layout, **constants)

    def make_choice() -> Any:
        product = found.bind(contiguous_layout(call.layout.device, found.dtype, call.layout.size))
        return library.LibraryChoice(product, call.inputs, None if finished else make_pass)

    description = found.name if finished else f"{found.name} + triton epilogue"
    return {description: Choice(make_choice, LIBRARY_LAUNCH)}
