"""Heads, gated activations and LoRA terms move into the GEMM, whatever the block's shape."""

import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from diffusers.models.embeddings import apply_rotary_emb
from families import block_of, on
from helpers import Rewriter, assert_ran_on_kernels, cloned, compiled, sqnr
from models import flux_block, randomize
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils._pytree import tree_leaves

import qinductor
from qinductor import hardware
from qinductor.cuda.sm90 import gemm
from qinductor.ops import fused
from qinductor.passes.products import limits

MOVED = ("norm+rope", "glu", "gelu", "lora")
NO_REGISTERED_OPS = SimpleNamespace(winner=lambda *_: None)


@pytest.fixture(autouse=True)
def _few_rows_count(monkeypatch):
    monkeypatch.setattr(limits, "FEWEST_ROWS", 20)


@pytest.fixture
def moved(monkeypatch):
    """What moves into the CUDA GEMM. By the ops' definitions, the result must stay as it was."""
    monkeypatch.setattr(gemm, "why_unavailable", lambda target: None)

    def check(model, *args, dynamic=False, **kwargs):
        results = []
        for selector in (None, NO_REGISTERED_OPS):
            torch.compiler.reset()
            run = Rewriter(model, dynamic, selector, scheme="int8")
            results.append(tree_leaves(run(*cloned(args), **kwargs)))
        for expected, actual in zip(*results, strict=True):
            assert (actual.dtype, actual.stride()) == (expected.dtype, expected.stride())
            assert sqnr(actual, expected) > 33
        return {name: run.fusions[f"gemm+{name}"] for name in MOVED if f"gemm+{name}" in run.fusions}

    return check


def adapted(model, *layers, rank=8, name="default"):
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=list(layers), init_lora_weights=False)
    return inject_adapter_in_model(config, model, name).eval()


class Block(nn.Module):
    """Grouped queries, a gate beside q, k and v, and a gated MLP."""

    def __init__(self, hidden=128, mlp=lambda a, b: F.silu(a) * b, also=lambda q, a: 0):
        super().__init__()
        widths = {"gate": 96, "q": 128, "k": 64, "v": 64, "a": hidden, "b": hidden}
        self.layers = nn.ModuleDict({name: nn.Linear(64, width) for name, width in widths.items()})
        self.norms = nn.ModuleList([nn.RMSNorm(32, 1e-6), nn.RMSNorm(32, 1e-5)])
        self.out, self.down = nn.Linear(128, 96), nn.Linear(hidden, 64)
        self.mlp, self.also = mlp, also

    def forward(self, x, cos, sin):
        x = F.layer_norm(x, [64])  # Inductor takes no input on a CPU for aligned
        gate, *heads, a, b = (layer(x) for layer in self.layers.values())
        q, k, v = (each.unflatten(-1, (-1, 32)) for each in heads)
        turned = [
            apply_rotary_emb(norm(each), (cos, sin), sequence_dim=1)
            for norm, each in zip(self.norms, (q, k), strict=True)
        ]
        attended = F.scaled_dot_product_attention(*(h.transpose(1, 2) for h in (*turned, v)), enable_gqa=True)
        gated = self.out(attended.transpose(1, 2).flatten(2)) * gate
        return gated + self.also(q, a), x + x[:, :1] * self.down(self.mlp(a, b))


def block(tokens=24, batch=2, device="cpu", dtype=torch.bfloat16, **changes):
    angles = torch.randn(tokens, 16, device=device).repeat_interleave(2, -1)
    x = torch.randn(batch, tokens, 64, device=device, dtype=dtype)
    return randomize(Block(**changes)).to(device, dtype), x, angles.cos(), angles.sin()


BOTH = {"norm+rope": 2, "glu": 1}
CASES = {
    "SwiGLU": ({}, BOTH),
    "GEGLU, gate last": ({"mlp": lambda a, b: a * F.gelu(b)}, BOTH),
    "a half that is its own gate": ({"mlp": lambda a, b: F.silu(a) * a}, {"norm+rope": 2}),
    "halves that fill no tile": ({"hidden": 96}, {"norm+rope": 2}),
    "a half that is read again": ({"also": lambda q, a: a[..., :96]}, {"norm+rope": 2}),
    "heads that are read again": ({"also": lambda q, a: q[..., 0, :1]}, {"glu": 1}),
    "few rows": ({"tokens": 9}, {}),
    "float16, whose product could overflow": ({"dtype": torch.float16}, {"norm+rope": 2}),
    "float32": ({"dtype": torch.float32}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_what_moves_and_its_near_misses(moved, case):
    changes, expected = CASES[case]
    assert moved(*block(**changes)) == expected


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("Qwen-Image", {"norm+rope": 4}),
        ("Z-Image", {"norm+rope": 2}),
        ("Krea 2", BOTH),
        ("MiniMax H3", {"glu": 1}),
    ],
)
def test_the_families(moved, family, expected):
    model, args, kwargs = block_of(family)
    assert moved(model, *args, **kwargs) == expected


def stored(scheme="int8", *arguments, **changes):
    model, *given = block(*arguments, **changes)
    qinductor.quantize_(model, scheme=scheme, min_features=0)
    return model, *given


def test_stored_layers_share_a_gemm_and_its_epilogues(moved):
    assert moved(*stored()) == BOTH


@pytest.mark.parametrize(
    ("target", "scheme", "options", "shares"),
    [
        ("sm_86", "int8", {}, True),
        ("sm_89", "fp8", {}, False),
        ("sm_90", "fp8", {}, True),
        ("sm_90", "fp8", {"fast_accum": False}, False),
        ("sm_90", "int8", {"cuda_ops": False}, False),
        ("sm_90", "nvfp4", {}, False),
    ],
)
def test_stored_layers_share_a_gemm_only_if_it_need_not_copy_them(pretend, target, scheme, options, shares):
    model, *arguments = stored(scheme)
    pretend(hardware.Target(target, triton=(3, 6)))
    run = Rewriter(model, None, NO_REGISTERED_OPS if options.get("cuda_ops", True) else None, **options)
    assert min(map(sqnr, run(*arguments), model(*arguments))) > 20
    assert run.fusions.get("shared gemm", 0) == shares


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["cuda", "triton"])
def test_a_gemm_reads_stored_layers_where_they_lie(request, kernels, monkeypatch, kind, dynamic):
    if kind == "cuda":
        request.getfixturevalue("hopper")
    else:
        monkeypatch.setattr(type(hardware.target_of(kernels)), "has_tma", False)
    # Inductor assumes that inputs are aligned on a GPU only.
    monkeypatch.setattr("torch._inductor.graph.should_assume_input_aligned", lambda _: True)
    model, *arguments = stored("int8", 70, device=kernels)
    run = compiled(model, dynamic, cuda_ops=kind == "cuda")
    _, (code,) = run_and_get_code(run, *arguments)
    assert not re.search(r"empty_strided\w+\(\(\d+, 64\), \(64, 1\), torch.int8", code)
    for given in (arguments, *[block(5, device=kernels)[1:]] * dynamic):
        assert min(map(sqnr, run(*given), model(*given))) > 33
    choices = {kernel.op: kernel.choice for kernel in qinductor.report().kernels}
    assert choices["scaled_mm[glu]"].startswith(kind)
    assert_ran_on_kernels()


@pytest.mark.parametrize(
    ("layers", "rank", "dynamic", "expected"),
    [
        (("gate", "q", "k", "v", "a", "b", "out", "down"), 32, True, BOTH | {"lora": 8}),
        (("k", "b"), 4, False, BOTH | {"lora": 2}),
        (("q", "a"), 160, False, {"norm+rope": 1}),
    ],
)
def test_lora_terms_move_first(moved, layers, rank, dynamic, expected):
    model, *arguments = block()
    assert moved(adapted(model, *layers, rank=rank), *arguments, dynamic=dynamic) == expected


@pytest.mark.parametrize(("rank", "expected"), [(16, {"lora": 2, "norm+rope": 2}), (160, {"norm+rope": 1})])
def test_joined_streams_lose_their_terms_together_or_not_at_all(moved, rank, expected):
    model, arguments, _ = flux_block("diffusers", "double", 2, 32, 1, 19, 23)
    config = LoraConfig(
        target_modules=["to_q", "add_q_proj"], rank_pattern={"to_q": rank}, init_lora_weights=False
    )
    found = moved(inject_adapter_in_model(config, model).eval(), *arguments)
    assert found == expected


def mlp(between, width=128, device="cpu", targets=("up", "down"), hidden=128):
    """``between`` makes the second layer's input from ``x`` and the first layer's output."""
    layers = nn.ModuleDict({"up": nn.Linear(64, hidden), "down": nn.Linear(width, 64)})
    layers = adapted(randomize(layers).to(device, torch.bfloat16), *targets)

    def model(x):
        x = F.layer_norm(x, [64])
        return layers["down"](between(x, layers["up"](x)))

    return model, torch.randn(2, 70, 64, device=device, dtype=torch.bfloat16)


def beside_its_input(x, hidden):
    return torch.cat([x, F.gelu(hidden, approximate="tanh")], -1)


@pytest.mark.parametrize(
    ("between", "width", "targets", "moves"),
    [
        (lambda x, hidden: F.gelu(hidden), 128, ("up", "down"), True),
        (lambda x, hidden: F.gelu(hidden), 128, ("down",), True),
        (beside_its_input, 192, ("up", "down"), True),
        (lambda x, hidden: F.gelu(hidden), 128, ("up",), False),
        (lambda x, hidden: F.silu(hidden), 128, ("up", "down"), False),
        (lambda x, h: torch.cat([h[..., :64], F.gelu(h[..., 64:])], -1), 128, ("down",), False),
        (lambda x, hidden: torch.cat([hidden, F.gelu(hidden)], -1), 256, ("up", "down"), False),
    ],
)
def test_a_gelu_that_a_lora_reads_moves(moved, between, width, targets, moves):
    assert moved(*mlp(between, width, targets=targets), dynamic=moves).get("gelu", 0) == moves


@pytest.mark.parametrize(
    ("between", "width"), [(beside_its_input, 192), (lambda x, h: F.silu(h[..., :128]) * h[..., 128:], 128)]
)
def test_a_lora_reads_what_the_gemm_wrote(monkeypatch, between, width):
    monkeypatch.setattr(gemm, "why_unavailable", lambda target: None)
    model, x = mlp(between, width, hidden=128 if width == 192 else 256, targets=["down"])
    for selector, keeping in ((None, 1), (NO_REGISTERED_OPS, 0)):
        torch.compiler.reset()
        run = Rewriter(model, False, selector, scheme="int8")
        assert sqnr(run(x), model(x)) > 33
        assert [node.target for node in run.graphs[0].gm.graph.nodes].count(
            fused.quantize_and_keep
        ) == keeping


def test_a_float16_down_product_is_not_split_into_sums_that_overflow():
    layers = adapted(nn.ModuleDict({"down": nn.Linear(128, 64)}).half(), "down")
    layers["down"].lora_A["default"].weight.fill_(0.1)
    run = Rewriter(lambda x: layers["down"](torch.cat([x, -x], -1)), scheme="int8")
    assert run(torch.full([70, 64], 12000.0).half()).isfinite().all()
    assert run.fusions["concat+quantize"] == 1


@pytest.mark.parametrize("kind", ["cuda", "triton"])
def test_the_kernels_run_a_gelu_after_a_lora(request, kernels, kind):
    if kind == "cuda":
        request.getfixturevalue("hopper")
    model, x = mlp(beside_its_input, 192, kernels)
    assert sqnr(compiled(model, scheme="int8", cuda_ops=kind == "cuda")(x), model(x)) > 33
    choices = {kernel.op: kernel.choice for kernel in qinductor.report().kernels}
    assert choices["scaled_mm[lora+gelu]"].startswith(kind)
    assert "quantize[concat]" in choices
    assert_ran_on_kernels()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_they_run_on_the_cuda_gemm(hopper, dynamic):
    model, *arguments = block(70, device=hopper)
    run = compiled(adapted(model, "q", "v", "b", "down"), dynamic, scheme="int8")
    for given in (arguments, *[block(5, device=hopper)[1:]] * dynamic):
        for actual, expected in zip(run(*given), model(*given), strict=True):
            assert sqnr(actual, expected) > 28
    report = qinductor.report()
    choices = {kernel.op: kernel.choice for kernel in report.kernels}
    for steps in ("lora+norm+rope", "lora+glu", "lora+gate+residual"):
        assert choices[f"scaled_mm[{steps}]"].startswith("cuda")
    assert report.graphs == 1
    assert {bool(layer.kernel) for layer in report.layers if layer.scheme} == {True}
    assert_ran_on_kernels()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_templates_take_gated_activations_and_lora_terms_in_int8(kernels, dynamic):
    model, *arguments = block(70, device=kernels)
    run = compiled(adapted(model, "v", "b", "down"), dynamic, scheme="int8", cuda_ops=False)
    for given in (arguments, *[block(5, device=kernels)[1:]] * dynamic):
        assert min(map(sqnr, run(*given), model(*given))) > 28
    choices = {kernel.op: kernel.choice for kernel in qinductor.report().kernels}
    for steps in ("lora", "lora+glu", "lora+gate+residual"):
        assert choices[f"scaled_mm[{steps}]"].startswith("triton")
    assert_ran_on_kernels()


@pytest.mark.slow
@pytest.mark.parametrize("leading", [(2, 70), (2, 3, 24)])
def test_a_lora_before_a_float32_residual_on_any_dynamic_rows(hopper, leading):
    layers = adapted(nn.ModuleDict({"out": nn.Linear(64, 256)}).to(hopper, torch.bfloat16), "out")

    def model(x, residual):
        return 2 * residual + residual.cos() * layers["out"](x)

    x, residual = (
        torch.randn(*leading, 64, device=hopper).bfloat16(),
        torch.randn(*leading, 256, device=hopper),
    )
    assert sqnr(compiled(model, True, scheme="int8")(x, residual), model(x, residual)) > 35
    assert "scaled_mm[lora+gate+residual]" in {kernel.op for kernel in qinductor.report().kernels}


def test_rows_that_depend_on_data_keep_their_terms(moved):
    layers = adapted(nn.ModuleDict({"out": nn.Linear(64, 64)}).bfloat16(), "out")
    x = torch.randn(90, 64).bfloat16()
    assert moved(lambda x: layers["out"](x[x[:, 0] > 0]) * 2, x) == {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "epilogues"),
    [
        ("FLUX.2 single", {"norm+rope", "glu"}),
        ("Qwen-Image", {"norm+rope"}),
        ("Qwen-Image 2.1", {"norm+rope"}),
        ("Z-Image", {"norm+rope"}),
        ("Krea 2", {"norm+rope", "glu"}),
        ("MiniMax H3", {"glu"}),
    ],
)
def test_each_family_runs_on_the_cuda_gemm(hopper, family, epilogues):
    model, args, kwargs = on(hopper, *block_of(family))
    actual = compiled(model, scheme="int8")(*args, **kwargs)
    assert min(map(sqnr, tree_leaves(actual), tree_leaves(model(*args, **kwargs)))) > 35
    assert {kernel.op for kernel in qinductor.report().kernels} >= {f"scaled_mm[{x}]" for x in epilogues}


@pytest.mark.parametrize(
    ("scheme", "rows", "fusion"),
    [
        ("int8", 70, "gemm+residual"),
        ("int8", 18, "residual+norm+quantize"),
        ("fp8", 70, "residual+norm+quantize"),
    ],
)
def test_a_residual_goes_to_the_gemm_that_is_surely_ours(hopper, scheme, rows, fusion):
    first, second = (nn.Linear(64, 64, device=hopper, dtype=torch.bfloat16) for _ in range(2))

    def model(x):
        x = x + first(x)
        return x * second(F.rms_norm(x, [64]))

    x = torch.randn(rows, 64, device=hopper).bfloat16()
    assert sqnr(compiled(model, scheme=scheme)(x), model(x)) > 25
    assert {name for name in qinductor.report().fusions if "residual" in name} == {fusion}
