"""Every candidate kernel of each op agrees with the op's definition."""

import random
from functools import partial

import pytest
import torch
from cuda_problem import Problem
from gemms import BF16, FP8, FP16, FP32, INT8, check_gemm, gemm_operands, noise, quantize_rows
from helpers import sqnr

from qinductor import hardware
from qinductor.layouts.blocks import FP8_BLOCK
from qinductor.ops import fused, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.codes import QuantSpec, largest_code, quantize
from qinductor.ops.recipe import Call
from qinductor.templates import rows as row_templates

NO_BIAS = "rescale(t0, t1, t2, None)"


def assert_quantizes(codes, scales, recipe):
    """Each value lies within half a step of the exact one, and each row fills the range of its codes."""
    exact = recipes.evaluate(recipe)
    largest = exact.abs().amax(-1, keepdim=True)
    rotates = any(call.prim is prims.rotate for call in recipes.calls(recipe))
    slack = largest * (2**-7 if rotates else 2**-11) + 1e-20
    half_step = scales / 2 if codes.dtype == INT8 else torch.maximum(exact.abs() * 2**-4, scales * 2**-10)
    assert codes.shape == exact.shape
    assert ((codes.float() * scales - exact).abs() <= half_step + slack).all()
    assert ((scales * largest_code(codes.dtype) - largest).abs() <= slack).all()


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


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [64, 1024])
@pytest.mark.parametrize("rows", [64, 4200])
def test_every_gemm_adds_a_low_rank_term(kernels, gemm_kernels, monkeypatch, rows, depth):
    """ptxas miscompiles a sum of one step that has no loop."""
    monkeypatch.setattr("qinductor.lowerings.hopper.accepts", lambda *_: False)
    problem = Problem("gate+low_rank", INT8, BF16, 1, rows, 768, depth)

    def op(site, x, w, operands):
        return fused.scaled_mm(x, w, operands, problem.recipe, BF16, True, site)

    for actual in gemm_kernels.compile(op)(problem.x, problem.w, problem.operands):
        assert sqnr(actual, problem.expected(), -1) > 42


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


def gathered(device, table, tokens):
    rows = noise(*table[:-1], 2 * table[-1], device=device)[..., table[-1] :]
    return Call(prims.gather, (rows, torch.randint(table[-2], (*tokens, 1), device=device).int()))


@pytest.mark.parametrize("width", [48, 1300])
def test_quantize_with_gathered_modulation_and_a_gate(kernels, row_kernels, width):
    scale, shift = gathered(kernels, (6, width), (9,)), gathered(kernels, (2, 2, width), (2, 9))
    x, gate = noise(2, 2, 9, width, device=kernels)
    check_quantize(
        row_kernels, Call(prims.sigmoid_gate, (Call(prims.modulate, (x, scale, shift)), gate)), FP8
    )


@pytest.mark.parametrize("codes", [FP8, INT8])
@pytest.mark.parametrize(
    ("lead", "n", "k", "dtype", "bias"),
    [
        pytest.param((300,), 528, 400, BF16, True, marks=pytest.mark.short, id="tma, ragged"),
        pytest.param((2, 65), 264, 128, FP32, False, id="tma, float32"),
        pytest.param((131,), 130, 250, FP16, True, id="unaligned"),
        pytest.param((16,), 64, 48, BF16, False, id="few rows"),
        pytest.param((), 16, 16, BF16, True, id="vector"),
    ],
)
def test_gemm(kernels, gemm_kernels, codes, lead, n, k, dtype, bias):
    check_gemm(gemm_kernels, *gemm_operands(lead, n, k, codes, dtype, kernels, bias), dtype)


@pytest.mark.parametrize(("codes", "dtype", "n"), [(FP8, BF16, 272), (INT8, BF16, 272), (FP8, FP32, 37)])
def test_gemm_with_gate_and_residual(kernels, gemm_kernels, codes, dtype, n):
    x, w, rescaled = gemm_operands((3, 50), n, 160, codes, dtype, kernels)
    gate = noise(3, 1, 3 * n, device=kernels)[..., 2 * n :]
    streams = noise(3, 53, n, dtype=dtype, device=kernels)
    residual = Call(prims.join, (streams[:, :9], streams[:, 12:]), {"dim": -2})
    check_gemm(gemm_kernels, x, w, Call(prims.gate_residual, (rescaled, gate, residual)), dtype)


@pytest.mark.parametrize(
    ("lead", "n", "glu", "starts"),
    [
        ((140,), 512, {"activation": "silu", "gate": 0}, None),
        ((2, 9), 256, {"activation": "gelu", "gate": 1}, (128,)),
        ((2, 70), 288, None, (-32, 96, 320)),
    ],
)
def test_gemm_with_a_gated_activation_or_a_low_rank_term(
    kernels, gemm_kernels, monkeypatch, lead, n, glu, starts
):
    monkeypatch.setattr("qinductor.lowerings.hopper.accepts", lambda *_: False)
    x, w, recipe = gemm_operands(lead, n, 160, INT8, BF16, kernels)
    if starts:
        down, up = noise(*lead, 64 * (1 + len(starts)), device=kernels) / 8, noise(n, 64, device=kernels)
        recipe = Call(prims.low_rank, (recipe, down, up), {"rank": 64, "starts": starts})
    check_gemm(gemm_kernels, x, w, Call(prims.glu, (recipe,), glu) if glu else recipe, BF16)


def test_gemm_with_a_gathered_gate(kernels, gemm_kernels):
    x, w, rescaled = gemm_operands((2, 70), 288, 160, INT8, BF16, kernels)
    gate, residual = gathered(kernels, (2, 3, 288), (70,)), noise(2, 70, 288, device=kernels)
    check_gemm(gemm_kernels, x, w, Call(prims.gate_residual, (rescaled, gate, residual)), BF16)


@pytest.mark.parametrize("codes", [FP8, INT8])
@pytest.mark.parametrize(
    ("lead", "n", "k", "dtype"), [((1,), 72, 1040, BF16), ((2, 8), 64, 512, FP16), ((3,), 37, 250, FP32)]
)
def test_weight_only_gemm(kernels, gemm_kernels, codes, lead, n, k, dtype):
    _, w, rescaled = gemm_operands(lead, n, k, codes, dtype, kernels)
    recipe = Call(prims.rescale, (fused.PRODUCT, None, *rescaled.args[2:]))
    recipe = Call(prims.add, (recipe, noise(*lead, n, dtype=dtype, device=kernels)))
    check_gemm(gemm_kernels, noise(*lead, k, dtype=dtype, device=kernels), w, recipe, dtype)


@pytest.mark.parametrize("codes", [FP8, INT8])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_weight_only_gemm_decodes_every_code_exactly(kernels, gemm_kernels, codes, dtype):
    w = (
        torch.randperm(256, device=kernels)
        .to(torch.uint8)
        .view(codes)
        .float()
        .nan_to_num()
        .to(codes)
        .view(16, 16)
    )
    text = "rescale(t0, None, None, None)"
    run = gemm_kernels.compile(lambda site, x, w: fused.scaled_mm(x, w, [], text, FP32, True, site))
    for actual in run(torch.eye(16, dtype=dtype, device=kernels), w):
        assert torch.equal(actual, w.float().T)


@pytest.mark.parametrize(
    ("m", "n", "k", "floats"),
    [(130, 272, 400, None), (67, 130, 250, None), (40, 136, 256, None), (2, 264, 400, BF16)],
)
def test_gemm_with_block_scales(kernels, gemm_kernels, m, n, k, floats):
    def uneven(*shape):
        return torch.randn(shape, device=kernels) * torch.linspace(0.1, 9, k, device=kernels)

    weight, x = uneven(n, k) * torch.linspace(9, 1, n, device=kernels)[:, None], uneven(m, k)
    parts = FP8_BLOCK.empty(n, k, kernels)
    FP8_BLOCK.quantize(weight.split(128), parts)
    w, w_blocks = parts.values()
    given, x_groups = (x.to(floats), None) if floats else quantize(x, FP8, QuantSpec.filling(FP8, group=128))
    text = "rescale(t0, None, None, None)"

    def gemm(site, x, w, *scales):
        return fused.scaled_mm(x, w, [], text, FP32, True, site, *scales)

    exact = gemm(0, given.float() if floats else given, w, w_blocks, x_groups)
    assert sqnr(exact, x @ weight.T, -1) > 24
    for actual in gemm_kernels.compile(gemm)(given, w, w_blocks, x_groups):
        assert sqnr(actual, exact, -1) > 60


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(12))
def test_gemm_on_random_problems_of_many_waves(gemm_kernels, seed):
    pick = random.Random(seed).choice
    lead, codes, dtype = (
        (pick([1, 2, 3]), pick([77, 1111, 4608])),
        [FP8, INT8][seed % 2],
        pick([BF16, BF16, FP16, FP32]),
    )
    n, k = pick([37, 1000, 2064, 3072]), pick([16, 160, 250, 3072])
    x, w, recipe = gemm_operands(lead, n, k, codes, dtype, "cuda")
    if seed % 3:
        streams = [noise(lead[0], count, n, dtype=dtype, device="cuda") for count in (9, lead[1] - 9)]
        gate = noise(lead[0], 1, n, dtype=dtype, device="cuda")
        recipe = Call(prims.gate_residual, (recipe, gate, Call(prims.join, tuple(streams), {"dim": -2})))
    check_gemm(gemm_kernels, x, w, recipe, dtype)


def test_gemm_with_promoted_sums(kernels, gemm_kernels):
    check_gemm(gemm_kernels, *gemm_operands((70,), 64, 4096, FP8, FP32, kernels), FP32, fast_accum=False)


def test_int8_sums_are_exact(kernels, gemm_kernels):
    x, w = (torch.randint(-127, 128, (rows, 1024), dtype=INT8, device=kernels) for rows in (70, 72))
    scales = [torch.ones(70, 1, device=kernels), torch.ones(72, device=kernels)]
    run = gemm_kernels.compile(lambda site, *args: fused.scaled_mm(*args, NO_BIAS, FP32, True, site))
    for actual in run(x, w, scales):
        assert torch.equal(actual.double(), x.double() @ w.double().T)


def epilogue(name, rescaled, like):
    term, gate, residual = (torch.randn_like(x) for x in (like, like[:, :1], like))
    if name == "lora":
        return Call(prims.gate_residual, (Call(prims.adapt, (rescaled, term)), gate, residual))
    others = {"add": (residual,), "adapt": (term,), "gate_residual": (gate, residual)}.get(name, ())
    return rescaled if name == "rescale" else Call(prims.PRIMS[name], (rescaled, *others))


@pytest.mark.parametrize(
    ("name", "dtype", "bias", "tokens", "n", "k"),
    [
        ("lora", BF16, True, 35, 32, 32),
        *(
            pytest.param(name, *form, 333, 768, 8192 if name == "lora" else 400, marks=pytest.mark.gpu)
            for name in ("rescale", "add", "adapt", "gate_residual", "lora", "gelu", "gelu_tanh")
            for form in ((BF16, True), (FP16, False), (FP32, True), (FP32, False))
        ),
    ],
    ids=str,
)
def test_all_candidates_give_the_same_bits_in_int8(
    hopper, gemm_kernels, monkeypatch, name, dtype, bias, tokens, n, k
):
    monkeypatch.setattr("torch._inductor.graph.should_assume_input_aligned", lambda _: True)  # as on a GPU
    x, w, rescaled = gemm_operands((2, tokens), n, k, INT8, dtype, hopper, bias)
    (_, *operands), text = recipes.encode(
        epilogue(name, rescaled, noise(2, tokens, n, dtype=dtype, device=hopper))
    )
    run = gemm_kernels.compile(lambda site, *args: fused.scaled_mm(*args, text, dtype, True, site))
    first, *others = run(x, w, operands)
    kinds = {"cuda"} if name == "gelu" else {"cuda", "triton", "torch._int_mm"}
    assert {choice.split()[0] for choice in gemm_kernels.chosen} == kinds
    pairs = zip(gemm_kernels.chosen[1:], others, strict=True)
    assert [choice for choice, result in pairs if not torch.equal(result, first)] == []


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


def linear(site, x, w, w_scales):
    codes, scales = fused.quantize([x], "t0", w.dtype, 100 + site)
    return codes, scales, fused.scaled_mm(codes, w, [scales, w_scales], NO_BIAS, BF16, True, site)


def assert_linear(result, x, w, w_scales):
    codes, scales, y = result
    assert_quantizes(codes, scales, x)
    assert sqnr(y, fused.scaled_mm(codes, w, [scales, w_scales], NO_BIAS, FP32, False, 0), -1) > 45


@pytest.mark.parametrize("codes", [FP8, INT8])
def test_one_graph_serves_any_number_of_rows(kernels, gemm_kernels, codes):
    w, w_scales = quantize_rows(torch.randn(48, 64, device=kernels), codes)
    run = gemm_kernels.compile(linear)
    for count in (130, 2, 16, 17, 64, 65, 300):
        x = noise(count, 64, device=kernels)
        torch._dynamo.mark_dynamic(x, 0)
        for actual in run(x, w, w_scales[:, 0]):
            assert_linear(actual, x, w, w_scales[:, 0])
    assert gemm_kernels.graphs == 1


@pytest.mark.gpu
@pytest.mark.parametrize("tma", [True, False])
@pytest.mark.parametrize(
    ("codes", "m", "n", "k", "row_stride"),
    [(FP8, 32769, 65536, 64, 64), (INT8, 524289, 64, 4096, 4096), (INT8, 3, 64, 256, 2**30)],
    ids=["output", "input", "stride"],
)
def test_offsets_beyond_32_bits(gemm_kernels, monkeypatch, codes, m, n, k, row_stride, tma):
    if not tma:
        monkeypatch.setattr(hardware.Target, "has_tma", False)
    w, w_scales = quantize_rows(torch.randn(n, k, device="cuda"), codes)

    def last_rows(site, *args):
        return [result[-3:].clone() for result in linear(site, *args)]

    run = gemm_kernels.compile(last_rows)
    large = torch.empty_strided((m, k), (row_stride, 1), dtype=BF16, device="cuda").normal_()
    for x in (noise(200, k, device="cuda"), large):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        for actual in run(x, w, w_scales[:, 0]):
            assert_linear(actual, x[-3:], w, w_scales[:, 0])
    del large, x
    torch.cuda.empty_cache()
