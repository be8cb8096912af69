"""Lower ``pool``, ``quantize_blocks``, ``weigh_blocks``, ``keep_blocks`` and ``attend``."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor

from qinductor import _torch, hardware
from qinductor._torch import V, ir
from qinductor.lowerings import choices, hopper, verify
from qinductor.lowerings.buffers import aligned, contiguous_layout, dense, hint, in_memory, scratch, view_in
from qinductor.lowerings.prepare import current
from qinductor.lowerings.select import Choice, Choices, lowering, select, triton_choice
from qinductor.ops import attention, key_blocks, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.attention import TOKENS
from qinductor.templates import attention as templates
from qinductor.templates import rows
from qinductor.templates.template import Template


@lowering(attention.pool)
def pool(operands: list[Any], recipe: str, site: int, run: int = TOKENS) -> Any:
    layout = contiguous_layout(operands[0].get_device(), torch.float32, _torch.traced_sizes())
    definition = partial(attention.pool, site=site, run=run)
    return _pass_over_blocks("pool", templates.POOL, definition, [], operands, recipe, layout, site, run)


@lowering(attention.quantize_blocks)
def quantize_blocks(operands: list[Any], recipe: str, dtype: torch.dtype, role: str, site: int) -> Any:
    device, spec = operands[0].get_device(), attention.block_spec(dtype)
    layout = contiguous_layout(device, dtype, _torch.traced_sizes(0))
    scales = scratch(contiguous_layout(device, torch.float32, _torch.traced_sizes(1)))
    constants: dict[str, Any] = {
        "EXPONENT_SHIFT": spec.exponent_shift,
        "LEAST_EXPONENT": spec.least_exponent,
        "DIVISOR": spec.divisor,
        "FLOOR": spec.floor,
        "INTEGERS": dtype == torch.int8,
        "EACH_TOKEN": attention.tokens_a_scale(role, dtype) == 1,
        "TRANSPOSED": attention.is_transposed(role, dtype),
    }
    definition = partial(attention.quantize_blocks, dtype=dtype, role=role, site=site)
    codes = _pass_over_blocks(
        "quantize_blocks",
        templates.QUANTIZE_BLOCKS,
        definition,
        [scales],
        operands,
        recipe,
        layout,
        site,
        **constants,
    )
    return codes, ir.TensorBox(scales)


def _pass_over_blocks(
    name: str,
    template: Template,
    definition: Callable[..., Any],
    written: list[Any],
    operands: list[Any],
    recipe: str,
    layout: Any,
    site: int,
    run: int = TOKENS,
    **constants: Any,
) -> Any:
    operands, target = [*map(in_memory, operands)], hardware.target_of(layout.device)
    decoded = recipes.decode(operands, recipe)
    batch, heads, tokens, width = sizes = recipes.shape(decoded, lambda x: x.get_size())
    inputs, grid = [*written, *operands], [batch * heads, tokens]
    choice = partial(triton_choice, template, inputs, layout, len(written), call_sizes=grid)
    constants = {"RECIPE": repr(recipe), "WALKS_RECIPE": True, "PTX": bool(target.sm), **constants}
    tiles = templates.block_tiles(target, run, int(width), recipes.has(decoded, prims.ROPES))
    if template is templates.POOL or rows.has_sums(decoded):
        tiles = tiles[:1]  # each has its own order of sums
    offered = {str(tile): choice(**constants, **tile.constants()) for tile in tiles}

    def compare(value: verify.Values, out: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        of_last_head = verify.Sample(-3, 1).of_call([*map(value, operands)], recipe)
        return [x[:, -1:] for x in (out, *map(value, written))], _torch.tensors_in(definition(*of_last_head))

    output, winner = select(name, recipe, offered, inputs, layout, verify.Oracle(compare))
    choices.record(site, name, recipe, sizes, winner)
    return output


@lowering(attention.weigh_blocks)
def weigh_blocks(q: Any, k: Any, scale: float, site: int, bias: Any = None) -> Any:
    given = {"q": aligned(q), "k": aligned(k)} | ({} if bias is None else {"bias": dense(bias)})
    layout = contiguous_layout(k.get_device(), torch.float32, _torch.traced_sizes())
    constants = templates.weighing_constants(hardware.target_of(layout.device), int(k.get_size()[3]))
    choice = _choice(templates.WEIGH_BLOCKS, given, layout, k.get_size()[2], scale, **constants)
    oracle = _oracle(partial(attention.weigh_blocks, scale=scale, site=site), given, by_block=True)
    output, winner = select(
        "weigh_blocks", "", {"triton": choice}, [*given.values()], layout, oracle, _examples(given)
    )
    choices.record(site, "weigh_blocks", "", layout.size, winner)
    return output


@lowering(key_blocks.keep_blocks)
def keep_blocks(*args: Any) -> Any:
    *given, run, site = args
    masses, *_ = given = [*map(dense, given)]
    *rows, blocks, _ = masses.get_size()
    layout, *others = (
        contiguous_layout(masses.get_device(), dtype, _torch.traced_sizes(at))
        for at, dtype in enumerate((torch.int32, torch.int32, torch.float32))
    )
    written, constants = [*map(scratch, others)], templates.keeping_constants(hint(blocks))
    V.graph.sizevars.guard_or_false(sympy.Le(blocks, constants["HELD"]))
    constants |= {"RUNS": TOKENS // run, "PTX": bool(hardware.target_of(layout.device).sm)}
    inputs, grid = [*written, *given], [math.prod(rows), 1]
    choice = triton_choice(templates.KEEP_BLOCKS, inputs, layout, len(written), call_sizes=grid, **constants)

    def compare(value: verify.Values, out: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        masses, selection, always, kinds, sizes = map(value, given)
        own = masses[:, -1:, -1:], selection, always[-1:], kinds[:, -1:], sizes[:, -1:]
        results = out, *map(value, written)
        return [x[:, -1:, -1:] for x in results], [*key_blocks.keep_blocks(*own, run, site)]

    examples = {len(written) + 1: lambda node: _torch.example_tensor(node).fill_(0.5)}
    kept, winner = select(
        "keep_blocks", str(run), {"triton": choice}, inputs, layout, verify.Oracle(compare), examples
    )
    choices.record(site, "keep_blocks", "", layout.size, winner)
    return kept, *map(ir.TensorBox, written)


@lowering(attention.attend)
def attend(*args: Any, **kwargs: Any) -> Any:
    call = dict(zip((p.name for p in _torch.parameters_of(attention.attend)), args, strict=False)) | kwargs
    scale, dtype, site, causal = (call.pop(name, False) for name in ("scale", "dtype", "site", "causal"))
    codes = call.get("q_scales") is not None
    laid_out = {"mask": in_memory} | dict.fromkeys(() if codes else ("q", "k", "v"), aligned)
    names = (p.name for p in _torch.parameters_of(attention.attend) if call.get(p.name) is not None)
    given = {name: laid_out.get(name, dense)(call[name]) for name in names}
    q, k, v, *_ = inputs = [*given.values()]
    _, _, queries, width = sizes = _torch.traced_sizes()
    strides = ir.FlexibleLayout.fill_ordered(sizes, attention.OUTPUT_ORDER[::-1])
    layout = ir.FixedLayout(q.get_device(), dtype, sizes, strides)
    head = attention.padded(q.get_size()[3])
    choice = partial(
        _choice,
        templates.ATTEND,
        given,
        layout,
        queries,
        scale,
        CAUSAL=causal,
        RAGGED=not V.graph.sizevars.statically_known_multiple_of(k.get_size()[2], TOKENS),
        TRANSPOSED=attention.is_transposed("values", v.get_dtype()),
        SCALES_EACH_QUERY=attention.tokens_a_scale("queries", q.get_dtype()) == 1,
        TOKENS=TOKENS,
        HEAD=head,
        DEPTH=attention.LEVEL_DEPTH,
        LOWEST_BIAS=attention.LOWEST_BIAS,
    )
    tiles = templates.attention_tiles(hardware.target_of(layout.device), codes, head > 128 or "mask" in given)
    # The CUDA kernels round the softmax's weights in their own ways, so none is timed against Triton's.
    cuda: Choices = (
        hopper.attention_choices(given, layout, scale) if current().cuda_ops and not causal else {}
    )
    offered = cuda or {
        str(tile): choice(tma=tile.tma, **tile.constants("kept" in given, int(width))) for tile in tiles
    }
    traits = {
        "int8" if q.get_dtype() == torch.int8 else "fp8": codes,
        "mask": "bias" in given or "mask" in given,
        "causal": causal,
        "spike": "pooled_k" in given,
    }
    labels = "+".join(label for label, applies in traits.items() if applies)
    oracle = _oracle(partial(attention.attend, scale=scale, dtype=dtype, site=site, causal=causal), given)
    output, winner = select("attend", labels, offered, inputs, layout, oracle, _examples(given))
    choices.record(site, f"attend[{labels}]", "", sizes, winner)
    return output


def _choice(
    template: Template, given: Mapping[str, Any], layout: Any, rows: Any, scale: float, **constants: Any
) -> Choice:
    """For a kernel with a program for each block of so many ``rows`` in each head of the queries."""
    batch, heads, *_ = given["q"].get_size()
    return triton_choice(
        template,
        [*given.values()],
        layout,
        call_sizes=[batch * heads, rows],
        PTX=bool(hardware.target_of(layout.device).sm),
        GIVEN=tuple(name.upper() for name in given),
        GROUP=hint(heads) // hint(given["k"].get_size()[1]),  # the pass has guarded it
        SCALE=scale,
        FACTOR=scale * attention.LOG2_E,
        LOG2_E=attention.LOG2_E,
        **constants,
    )


def _oracle(
    definition: Callable[..., Tensor], given: Mapping[str, Any], by_block: bool = False
) -> verify.Oracle:
    """Its sample is the first block of the queries that share the last head of keys."""
    by_token = ("q", "mask", *["q_scales"] * (given["q"].get_dtype() == torch.int8))
    places = dict.fromkeys(("q_scales", "kept", "biased", "pooled_bias"), 1) | dict.fromkeys(by_token, TOKENS)

    def compare(value: verify.Values, out: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        def sample(x: Tensor, queries: int | None) -> Tensor:
            return x[:, -max(x.shape[1] // hint(given["k"].get_size()[1]), 1) :, :queries]

        expected = definition(**{name: sample(value(x), places.get(name)) for name, x in given.items()})
        return [sample(out, 1 if by_block else TOKENS)], [expected]

    # The definition does not round the softmax's weights.
    return verify.Oracle(compare, [x for name, x in given.items() if name.endswith("scales")], decibels=20)


def _examples(given: Mapping[str, Any]) -> verify.Examples:
    makers = {
        "kept": partial(_example_list, slice(-1) if "bias" in given else slice(0, None, 2)),
        "biased": partial(_example_list, slice(-1, None)),
        "bias": partial(_example_bias, hint(given["k"].get_size()[2])),
    }
    return {at: makers[name] for at, name in enumerate(given) if name in makers}


def _example_bias(keys: int, node: Any) -> Tensor:
    """It hides what lies beyond the keys in the last block."""
    buffer = _torch.example_tensor(node)
    view_in(buffer, node).flatten(-2)[..., keys:] = -torch.inf
    return buffer


def _example_list(chosen: slice, node: Any) -> Tensor:
    """A valid list of blocks for the autotuner."""
    listed = _torch.example_tensor(node)
    numbers = range(blocks := listed.shape[-1] - 1)[chosen]
    return listed.copy_(torch.tensor([len(numbers), *numbers, *[blocks] * (blocks - len(numbers))]))
