"""The CUDA GEMM's epilogue writes the operands of attention: the rewrite, and the kernel on an H100."""

import re

import pytest
import torch
import torch.nn.functional as F
from cuda_problem import BF16, FP8, FP16, INT8, Problem
from functorch.compile import aot_module_simplified, make_boxed_func
from helpers import assert_block_agrees, assert_ran_on_kernels, cloned, compiled, compiler_log, sqnr
from models import flux_block, randomize

import qinductor
from qinductor import lowerings
from qinductor.autotune import selector
from qinductor.cuda import nvrtc
from qinductor.cuda.sm90 import gemm, launch
from qinductor.lowerings.heads import fuse_into_gemms
from qinductor.ops import attention, block_ops, fused, key_blocks, registry
from qinductor.ops.heads import Plan, Result, scaled_mm_heads

DENSE = ["0 codes", "1 floats", "1 sums", "2 transposed"]
SPARSE = ["0 codes", "0 floats", "1 floats", "1 sums", "2 sums", "2 transposed"]
OTHER_GEMMS = {"double": 6, "single": 2}

needs_nvrtc = pytest.mark.skipif(bool(nvrtc.why_unavailable()), reason="needs NVRTC")


@pytest.fixture
def graphs(monkeypatch):
    """The ATen graphs of what is compiled, rewritten. They run eagerly, and must keep every bit."""
    found = []

    def rewrite(gm, _):
        before = torch.fx.GraphModule(gm, copy_of(gm.graph))
        fuse_into_gemms(gm.graph)
        gm.graph.lint()
        gm.recompile()
        found.append(gm.graph)

        def run(*inputs):
            copies = [x if hasattr(x, "fetcher") else cloned(x) for x in inputs]  # a ticket has no values
            expected, actual = before(*copies), gm(*inputs)
            torch.testing.assert_close(actual, expected, rtol=0, atol=0)
            return actual

        return make_boxed_func(run)

    def copy_of(graph):
        copy = torch.fx.Graph()
        copy.output(copy.graph_copy(graph, {}))
        return copy

    def compile_graph(gm, inputs, *_):
        return aot_module_simplified(gm, inputs, rewrite), lowerings.Chosen()

    def winner(self, target, calls, notes):
        return registry.registered(target)[0] if target is block_ops.ssb_prepare else None

    monkeypatch.setattr(gemm, "why_unavailable", lambda target: None)
    monkeypatch.setattr(lowerings, "compile_graph", compile_graph)
    monkeypatch.setattr(selector.Autotuner, "winner", winner)
    return found


def fused_gemms(graph):
    """The streams and the results of each fused GEMM."""
    return [
        (
            len(node.args[0]),
            [f"{result.section} {result.kind}" for result in Plan.parse(node.args[5]).results],
        )
        for node in graph.find_nodes(op="call_function", target=scaled_mm_heads)
    ]


def passes(graph):
    return [node.target._opname for node in graph.nodes if node.target in attention.FUSED_OPS[:2]]


@pytest.mark.parametrize(
    ("spelling", "kind", "scheme", "batch", "dynamic"),
    [
        pytest.param("diffusers", "double", "fp8", 1, None, marks=pytest.mark.short),
        ("comfyui", "double", "int8", 1, False),
        ("comfyui", "single", "fp8", 2, True),
    ],
)
def test_of_a_flux_blocks_passes_only_that_over_k_is_left(graphs, spelling, kind, scheme, batch, dynamic):
    block, *_ = flux_block(spelling, kind, 2, 128)
    run = compiled(block, dynamic, scheme=scheme, attention="fp8")
    for image in [20, 30] if dynamic is None else [20]:  # the second size makes the image's tokens dynamic
        assert_block_agrees(run, block, *flux_block(spelling, kind, 2, 128, batch, 128, image)[1:], 19)
        assert fused_gemms(graphs[-1]) == [(1 + (kind == "double"), DENSE)]
        assert passes(graphs[-1]) == ["quantize_blocks"]
        assert len(graphs[-1].find_nodes(op="call_function", target=fused.scaled_mm)) == OTHER_GEMMS[kind]


@pytest.mark.parametrize(
    ("option", "dense", "sparse"),
    [
        ("fp8", [(1, DENSE)], SPARSE),
        ("int8", [(1, ["0 floats", "1 floats", "1 sums", "2 transposed"])], SPARSE[1:]),
        ("exact", [], ["0 floats", "1 floats", "1 sums", "2 floats", "2 sums"]),
    ],
)
def test_a_long_sparse_step_gets_its_sums_there(graphs, monkeypatch, option, dense, sparse):
    monkeypatch.setattr(key_blocks, "pooled_run", lambda keys: attention.TOKENS)
    block, arguments, _ = flux_block("bfl", "single", 1, 128, 1, 8, 400)
    schedule = qinductor.SpikeSchedule(switch_pct=0)
    schedule.start(1)
    with schedule.step(0):
        compiled(block, scheme="fp8", attention=option)(*arguments)
    assert [*map(fused_gemms, graphs)] == [dense, [(1, sparse)], []]
    assert "pool" not in passes(graphs[1])


def test_stored_weights_take_that_way_too_without_a_copy(graphs):
    block, arguments, _ = flux_block("diffusers", "double", 1, 128, 1, 128, 20)
    compiled(qinductor.quantize_(block, scheme="fp8", min_features=0), attention="fp8")(*arguments)
    assert fused_gemms(graphs[0]) == [(2, DENSE)]
    (merged,) = graphs[0].find_nodes(op="call_function", target=scaled_mm_heads)
    assert [w.op for w in merged.args[1]] == ["placeholder"] * 6


def split(qkv, head=128):
    return qkv.unflatten(-1, (3, -1, head)).permute(2, 0, 3, 1, 4)


def attending(qkv, head=128):
    return F.scaled_dot_product_attention(*split(qkv, head))


def joined(text, image):
    return F.scaled_dot_product_attention(
        *map(torch.cat, zip(split(text), split(image), strict=True), [2] * 3)
    )


@pytest.mark.parametrize(
    ("function", "options", "fires"),
    [
        (lambda layer, x: attending(layer(x)), {}, True),
        (lambda layer, x: joined(layer(x[:, :128]), layer(-x)), {}, True),
        (lambda layer, x: joined(layer(x[:, :77]), layer(-x)), {}, False),
        (lambda layer, x: attending(layer(x), head=64), {}, False),
        (lambda layer, x: attending(layer(x)[:, 1:]), {}, False),
        (lambda layer, x: attending(layer(x).view(1, -1, 768)), {}, False),
        (lambda layer, x: attending(layer(x).unflatten(-1, (-1, 2)).mT.flatten(-2)), {}, False),
        (lambda layer, x: attending(qkv := layer(x)) + split(qkv)[2], {}, False),
        (lambda layer, x: attending(layer(x)), {"fast_accum": False}, False),
        (lambda layer, x: attending(layer(x)), {"activations": "float"}, False),
    ],
)
def test_any_layer_whose_heads_only_attention_reads(graphs, function, options, fires):
    layer, x = randomize(torch.nn.Linear(32, 768)).bfloat16(), torch.randn(2, 130, 32).bfloat16()
    compiled(function, scheme="fp8", attention="fp8", **options)(layer, x)
    assert bool(fused_gemms(graphs[0])) == fires
    assert len(passes(graphs[0])) == (1 if fires else 4)


@pytest.mark.short
def test_two_streams_run_on_the_kernel_when_one_is_dynamic(hopper):
    layers = [randomize(torch.nn.Linear(32, 384)).to(hopper, BF16) for _ in range(2)]

    def streams(text, image):
        return joined(layers[0](text), layers[1](image))

    run = compiled(streams, scheme="fp8", attention="fp8")
    for tokens in (20, 30):
        text, image = (torch.randn(1, count, 32).to(hopper, BF16) for count in (128, tokens))
        torch._dynamo.mark_dynamic(image, 1)
        assert sqnr(run(text, image), streams(text, image)) > 19
    ops = [kernel.op for kernel in qinductor.report().kernels if kernel.op != "quantize"]
    assert ops == ["scaled_mm_heads", "scaled_mm_heads", "quantize_blocks", "attend[fp8]"]
    assert_ran_on_kernels()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "count", "batch", "sizes", "options"),
    [
        ("double", 3, 1, [300] * 4, {"mode": "reduce-overhead"}),
        ("double", 2, 1, [300, 384, 77], {}),
        ("stored double", 2, 1, [300], {"dynamic": False}),
        ("single", 2, 2, [300, 384, 77], {"dynamic": True}),
    ],
)
def test_blocks_run_on_the_kernel(hopper, kind, count, batch, sizes, options):
    stored, _, kind = kind.rpartition(" ")
    block, *_ = flux_block("diffusers", kind, count, 128, device=hopper)
    if stored:
        qinductor.quantize_(block, scheme="fp8", min_features=0)
    run = compiled(block, scheme="fp8", attention="fp8", **options)
    for image in sizes:
        _, *given = flux_block("diffusers", kind, count, 128, batch, 128, image, device=hopper)
        assert_block_agrees(run, block, *given, 19)
    report = qinductor.report()
    ops = [kernel.op for kernel in report.kernels]
    assert report.graphs == (1 if options else 2)
    assert ops.count("scaled_mm_heads[norm+rope]") == report.graphs * (1 + (kind == "double"))
    assert all(layer.kernel for layer in report.layers if layer.scheme)
    assert_ran_on_kernels()


class Streams:
    """Every kind of result, of a section that has a RoPE and of one that has none."""

    def __init__(self, epilogue, dtype, out, batch, tokens, heads, device="cuda"):
        self.problems = [
            Problem(epilogue, dtype, out, batch, n, 384 * heads, 400, device=device) for n in tokens
        ]
        kinds = (("floats", 1.0), ("sums", 1.0), ("codes", 0.127), ("transposed", 1.0))
        self.plan = Plan(heads, tuple(Result(section, *kind) for section in (1, 2) for kind in kinds))

    def variants(self, plan=""):
        return [
            gemm.Variant.of(p.x, p.w, p.operands, p.recipe, p.out, gemm.SMALL_TILE, plan)
            for p in self.problems
        ]

    def expected(self):
        """From the floats that the same GEMM writes."""
        products = [
            problem.run(variant) for problem, variant in zip(self.problems, self.variants(), strict=True)
        ]
        return self.plan.apply(torch.cat(products, 1).to(self.problems[0].out))

    def run(self, like):
        out, *written = (torch.full_like(x, torch.nan, dtype=torch.float32).to(x.dtype) for x in like)
        tensors = [x for problem in self.problems for x in (problem.x, problem.w, *problem.operands)]
        variants = [variant.text() for variant in self.variants(self.plan.text())]
        return launch.multiply_heads(
            *written, *tensors, variants=variants, written=len(written), out=out
        ), *written


@needs_nvrtc
@pytest.mark.parametrize(("dtype", "out", "batch", "heads"), [(FP8, BF16, 1, 2), (INT8, FP16, 2, 1)])
def test_the_source_compiles_and_keeps_all_in_registers(dtype, out, batch, heads):
    streams = Streams("rope", dtype, out, batch, [20], heads, "cpu")
    log = compiler_log(streams.variants(streams.plan.text())[0].source())
    assert " 0 bytes stack frame, 0 bytes spill stores" in log
    assert not re.search("warning|Performance Loss|ignored", log), log


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("epilogue", "dtype", "out", "batch", "tokens", "heads"),
    [
        ("rope", FP8, BF16, 1, [512, 4099], 6),
        ("rope_matrix", INT8, FP16, 3, [128, 256, 77], 3),
        ("plain", FP8, FP16, 2, [1], 1),
        ("plain", INT8, BF16, 5, [1217], 4),
    ],
)
def test_the_results_are_those_of_the_passes(hopper, epilogue, dtype, out, batch, tokens, heads):
    streams = Streams(epilogue, dtype, out, batch, tokens, heads)
    for problem in streams.problems:
        x_scales, _, bias, *_ = problem.operands
        x_scales *= torch.randint_like(x_scales, -8, 8).exp2()
        x_scales[0, :128], bias[-128:] = 0, 0  # a block of zeros
    expected = streams.expected()
    first = streams.run(expected)
    for actual, wanted in zip(first, expected, strict=True):
        is_sum = wanted.dim() == 4 and wanted.dtype == torch.float32
        assert (actual.float() - wanted.float()).abs().max() <= is_sum * 1e-6 * wanted.float().abs().max()
    for _ in range(200):
        assert all(torch.equal(a.float(), b.float()) for a, b in zip(streams.run(first), first, strict=True))


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_shows_in_its_blocks_scales_alone(hopper, bad):
    streams = Streams("plain", FP8, BF16, 2, [130], 2)
    streams.problems[0].operands[0][1, 0] = bad  # the first sample's last tile loads this row too
    expected = streams.expected()
    for actual, wanted in zip(streams.run(expected), expected, strict=True):
        assert torch.equal(actual[0].float().isfinite(), wanted[0].float().isfinite())
        if wanted.dim() == 3:
            assert torch.equal(actual, wanted)
            assert actual.isinf().sum() == 2
