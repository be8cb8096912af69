"""Every candidate kernel for rows agrees with its op's definition."""

import random
from functools import partial

import pytest
import torch
from gemms import BF16, FP8, FP16, FP32, INT8, noise
from row_checks import assert_quantizes, gathered

from qinductor import hardware
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec, largest_code
from qinductor.ops.recipe import Call
from qinductor.templates import rows as row_templates


def check_quantize(row_kernels, recipe, dtype, dynamic=False):
    operands, text = recipes.encode(recipe)
    run = row_kernels.compile(lambda site, xs: fused.quantize(xs, text, dtype, site), dynamic)
    for codes, scales in run(operands):
        assert_quantizes(codes, scales, recipe)


@pytest.mark.parametrize("dtype", [FP8, INT8])
def test_quantize_gives_the_definitions_very_codes(kernels, row_kernels, dtype):
    limit = int(largest_code(dtype))
    x = torch.randint(-4 * limit, 4 * limit, (7, 1100), device=kernels) / 4  # many ties
    x[:, 0] = limit
    run = row_kernels.compile(lambda site, x: fused.quantize([x], "t0", dtype, site))
    expected = fused.quantize([x], "t0", dtype, 0)[0]
    for codes, _ in run(x):
        assert torch.equal(codes.float(), expected.float())


@pytest.mark.parametrize("seed", range(10))
def test_quantize_with_random_producers(kernels, row_kernels, seed):
    pick = random.Random(seed).choice
    group = [1, 4, 16, 64, 256][seed % 5]
    width = pick([1, 3, 5, 9]) * max(group, pick([1, 2, 64, 256]))
    batch, tokens, dtype = pick([1, 3]), pick([1, 5, 18]), pick([BF16, FP16, FP32])

    def operand(*shape):
        return noise(*shape, dtype=dtype, device=kernels)

    x = noise(batch, tokens + 2, width + 24, dtype=dtype, device=kernels, outliers=True)[
        :, 1:-1, 8 : width + 8
    ]
    if seed % 2:
        x = Call(prims.join, (x, operand(batch, 3, width)), {"dim": -2})
    if seed % 3:
        x = Call(
            prims.layer_norm, (x, pick([None, operand(width)]), pick([None, operand(width)])), {"eps": 1e-5}
        )
    else:
        x = Call(prims.rms_norm, (x, pick([None, operand(width)])), {"eps": 1e-6})
    scale, shift = operand(batch, 1, 2 * width).chunk(2, -1)
    x = Call(prims.modulate, (x, scale, shift))
    x = Call(prims.rotate, (x,), {"group": group}) if group > 1 else x
    check_quantize(row_kernels, x, INT8 if group > 1 else FP8)


def test_deferring_the_loads_of_tables_changes_no_bit(kernels, row_kernels, monkeypatch):
    first, second, scale, *affine = (
        noise(*shape, 1280, device=kernels) for shape in ((2, 3), (2, 4), (2, 1), (), ())
    )
    normed = Call(prims.layer_norm, (Call(prims.join, (first, second), {"dim": -2}), *affine), {"eps": 1e-5})
    operands, text = recipes.encode(recipe := Call(prims.modulate, (normed, scale, scale)))
    results = []
    for many in (1, 100):
        torch.compiler.reset()
        monkeypatch.setattr(row_templates, "_MANY_ROWS", many)
        (tile,) = row_templates.candidates(hardware.target_of(kernels), recipe, None, 7, 1280)
        assert tile.defers == (many == 1)
        run = row_kernels.compile(lambda site, xs: fused.map_rows(xs, text, FP32, [0, 1, 2], site))
        results.append(run(operands)[0])
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], recipes.evaluate(recipe), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("widths", "group"), [((1024, 4096), 256), ((72, 184), 256), ((1300, 7, 801), 4), ((5, 20), 1)]
)
def test_quantize_with_gelu_and_concat(kernels, row_kernels, widths, group):
    first, *others = (noise(2, 3, width, device=kernels, outliers=True) for width in widths)
    activated = [Call(prim, (x,)) for prim, x in zip((prims.gelu_tanh, prims.gelu), others, strict=False)]
    check_quantize(
        row_kernels, Call(prims.rotate, (Call(prims.concat, (first, *activated)),), {"group": group}), INT8
    )


@pytest.mark.parametrize(("width", "group"), [(200, 0), (1300, 128)])
def test_quantize_keeps_the_sum_that_it_normalises(kernels, row_kernels, width, group):
    x, residual = noise(2, 3, width, device=kernels), noise(2, 3, width, dtype=FP32, device=kernels)
    total = Call(prims.keep, (Call(prims.add, (x, residual)),))
    operands, text = recipes.encode(
        Call(prims.rms_norm, (total, noise(width, device=kernels)), {"eps": 1e-6})
    )
    rule = QuantSpec.filling(FP8, group=group).text

    def op(site, operands):
        return fused.quantize_and_keep(operands, text, FP8, site, rule, FP32)

    expected = op(0, operands)
    for codes, scales, kept in row_kernels.compile(op)(operands):
        assert (codes.float() == expected[0].float()).float().mean() > 0.99
        torch.testing.assert_close(scales, expected[1])
        assert torch.equal(kept, x + residual)


def test_parts_of_a_row_in_tiles_of_their_own(kernels, tile_kernels):
    first, a, b = (noise(3, width, dtype=FP32, device=kernels) for width in (1500, 3001, 3001))
    operands, text = recipes.encode(
        Call(prims.concat, (first, Call(prims.multiply, (Call(prims.silu, (a,)), b))))
    )
    for actual in tile_kernels.compile(lambda site, xs: fused.map_rows(xs, text, FP32, [0, 1], site))(
        operands
    ):
        torch.testing.assert_close(actual, torch.cat([first, torch.nn.functional.silu(a) * b], 1))


@pytest.mark.parametrize("view", ["vector", "transposed", "every third column", "expanded"])
def test_quantize_reads_any_view(kernels, row_kernels, view):
    x = noise(48, 48, device=kernels)
    views = {
        "vector": x[3],
        "transposed": x.T,
        "every third column": x[:, 1::3],
        "expanded": x[0].expand(5, 48),
    }
    check_quantize(row_kernels, views[view], FP8)


@pytest.mark.parametrize(
    ("dtype", "group", "width"), [(FP8, 1, 1500), (INT8, 1, 64), (INT8, 16, 48), (INT8, 256, 1536)]
)
def test_quantize_keeps_each_rows_trouble_to_itself(kernels, row_kernels, dtype, group, width):
    x = noise(8, width, device=kernels)
    x[1], x[3, 5], x[4, -1], x[6, 0] = 0, torch.nan, torch.inf, -torch.inf
    text = f"rotate(t0, group={group})" if group > 1 else "t0"
    finite = [0, 1, 2, 5, 7]
    for codes, scales in row_kernels.compile(lambda site, x: fused.quantize([x], text, dtype, site))(x):
        assert scales.isfinite().nonzero()[:, 0].tolist() == finite
        assert_quantizes(codes.float()[finite].to(dtype), scales[finite], recipes.decode([x[finite]], text))


@pytest.mark.parametrize(
    ("prim", "heads", "head_dim", "order", "dtype"),
    [
        (prims.rope, 24, 128, [0, 1, 2, 3], BF16),
        (prims.rope, 5, 72, [0, 2, 1, 3], FP16),
        (prims.rope_halves, 8, 128, [0, 1, 2, 3], BF16),
        (prims.rope_halves, 3, 16, [0, 2, 1, 3], FP32),
        (prims.rope_matrix, 1, 6, [0, 1, 2, 3], FP32),
        (prims.rope_matrix, 9, 64, [0, 2, 1, 3], BF16),
    ],
)
def test_head_norm_and_rope(kernels, row_kernels, prim, heads, head_dim, order, dtype):
    def stream(tokens):
        q = noise(2, tokens, 3, heads, head_dim, dtype=dtype, device=kernels)[:, :, 1]
        return Call(prims.rms_norm, (q, noise(head_dim, dtype=dtype, device=kernels)), {"eps": 1e-6})

    tables = noise(7, 1, head_dim, 2, dtype=FP32, device=kernels).unbind(-1)
    halves = {"head": head_dim, "half": head_dim // 2} if prim is prims.rope_halves else {}
    streams = Call(prims.join, (stream(3), stream(4)), {"dim": -3})
    check_map_rows(row_kernels, Call(prim, (streams, *tables), halves), dtype, order)


def check_map_rows(row_kernels, recipe, dtype, order):
    operands, text = recipes.encode(recipe)
    expected = fused.map_rows(operands, text, dtype, order, 0)
    for actual in row_kernels.compile(lambda site, xs: fused.map_rows(xs, text, dtype, order, site))(
        operands
    ):
        assert actual.stride() == expected.stride()
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("heads", "head", "half", "table"),
    [(20, 128, 64, (20, 1, 64)), (3, 32, 12, (1, 32)), (1, 128, 48, (1, 128)), (5, 64, 0, (5, 1))],
)
def test_norm_across_heads_with_tables_for_heads(kernels, row_kernels, heads, head, half, table):
    shape = (heads, 2, half) if len(table) == 3 else (heads, head)
    x, weight = noise(2, 3, heads * head, device=kernels), noise(heads * head, device=kernels)
    tables = [Call(prims.as_row, (t,), {"shape": shape}) for t in noise(2, 3, *table, device=kernels)]
    prim, constants = (prims.rope_halves, {"head": head, "half": half}) if half else (prims.rope, {})
    normed = Call(prims.rms_norm, (x, weight), {"eps": 1e-6})
    check_map_rows(row_kernels, Call(prim, (normed, *tables), constants), BF16, [0, 1, 2])


@pytest.mark.parametrize("width", [48, 1300])
def test_quantize_with_gathered_modulation_and_a_gate(kernels, row_kernels, width):
    scale, shift = gathered(kernels, (6, width), (9,)), gathered(kernels, (2, 2, width), (2, 9))
    x, gate = noise(2, 2, 9, width, device=kernels)
    check_quantize(
        row_kernels, Call(prims.sigmoid_gate, (Call(prims.modulate, (x, scale, shift)), gate)), FP8
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "width"), [(333, 3072), (333, 128), (3, 64)])
@pytest.mark.parametrize("prim", [prims.layer_norm, prims.rms_norm, prims.gelu_tanh], ids=lambda s: s.name)
def test_all_candidates_give_the_same_codes(row_kernels, prim, tokens, width):
    x, weight = noise(2, tokens, width, device="cuda"), noise(width, device="cuda")
    given = Call(prim, (x, weight, weight)[: len(prim.operands)], dict.fromkeys(prim.constants, 1e-6))
    operands, text = recipes.encode(Call(prims.rotate, (given,), {"group": 64}))
    first, *others = row_kernels.compile(lambda site, xs: fused.quantize(xs, text, INT8, site))(operands)
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(("rows", "width"), [(4608, 3072), (1, 4096), (2, 128)])
def test_no_clock_chooses_the_order_of_a_norms_sum(rows, width):
    norm = recipes.decode([0], "rms_norm(t0, None, eps=1e-06)")
    tiles = partial(
        row_templates.candidates,
        hardware.Target("sm_90"),
        spec=QuantSpec.filling(INT8),
        rows=rows,
        width=width,
    )
    assert [tile.num_warps for tile in tiles(norm)] == [4]
    assert len(tiles(0)) > 1
