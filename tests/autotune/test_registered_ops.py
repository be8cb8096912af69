"""A user's op is offered the calls that it accepts, checked, timed, and accounted for in the report."""

import itertools
import runpy
from pathlib import Path

import pytest
import torch
from helpers import DEVICE, SQNR, assert_block_agrees, assert_rows_close, compiled, sqnr
from models import flux_block
from torch import Tensor

import qinductor
from qinductor import hardware
from qinductor.autotune import timer
from qinductor.cuda import nvrtc
from qinductor.ops import block_ops, check, fused, registry

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "registered_op.py"))
NAME = "example::int8_linear"


@pytest.fixture(autouse=True)
def _only_this_tests_ops(monkeypatch):
    monkeypatch.setattr(registry, "_registered", [])


def wrapped(name, target, change=lambda result: result):
    """An opaque op with a target's arguments, as an extension would have. It counts its calls."""
    schema = str(target._schema).removeprefix(target.name())

    def run(*arguments):
        op.calls += 1
        return change(target(*arguments))

    op = torch.library.custom_op(f"tests::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(target)
    op.calls = 0
    return op


def run_layer(bias=True, rows=40, **options):
    layer, x = torch.nn.Linear(64, 96, bias, DEVICE), torch.randn(rows, 64, device=DEVICE)
    assert_rows_close(compiled(layer, scheme="int8", **options)(x), layer(x), SQNR["int8"])
    return qinductor.report()


def notes():
    return "\n".join(qinductor.report().notes)


@pytest.mark.short
def test_the_example_runs_the_layer_if_it_wins(registered_ops_win):
    EXAMPLE["register"]()
    assert run_layer().layers[0].kernel == NAME


def test_the_report_tells_why_an_op_declined(registered_ops_win):
    EXAMPLE["register"]()
    assert run_layer(bias=False).layers[0].kernel != NAME
    assert f"{NAME} declined scaled_mm: it has a bias and no other epilogue" in notes()


def test_the_faster_one_wins(monkeypatch):
    times = iter([1.0, 2.0])  # of the templates, then of the op
    monkeypatch.setattr(timer, "milliseconds", lambda *_: next(times))
    qinductor.register_candidate("quantize", op := wrapped("slow", fused.quantize), lambda call: True)
    run_layer()
    assert "tests::slow lost quantize to the templates" in notes()
    assert op.calls == 1


def test_an_op_is_checked_in_every_compilation(monkeypatch):
    """It may have been edited since."""
    times = itertools.count()
    monkeypatch.setattr(timer, "milliseconds", lambda *_: next(times))
    qinductor.register_candidate("quantize", op := wrapped("again", fused.quantize), lambda call: True)
    for _ in range(2):
        torch.compiler.reset()
        run_layer()
    assert op.calls == 2


def test_a_built_in_op_runs_untried_and_is_what_a_users_op_must_beat(monkeypatch):
    times = iter([1.0, 2.0])  # enough for one comparison
    monkeypatch.setattr(timer, "milliseconds", lambda *_: next(times))
    ours = wrapped("ours", fused.quantize)
    built_in = registry.Candidate(fused.quantize, ours._opoverload, lambda call: True, is_built_in=True)
    registry._registered.append(built_in)
    assert run_layer().kernels[0].choice == "tests::ours"
    assert ours.calls == 1
    torch.compiler.reset()
    qinductor.register_candidate("quantize", wrapped("theirs", fused.quantize), lambda call: True)
    run_layer()
    assert "tests::theirs lost quantize to tests::ours" in notes()


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda y: y.flip(0), "its result differs"),
        (lambda y: y * torch.nan, "its result is not finite"),
        (lambda y: 1 / 0, "it raised ZeroDivisionError"),
    ],
    ids=["wrong", "nan", "raises"],
)
def test_an_op_with_a_wrong_result_is_left_out(registered_ops_win, change, fault):
    qinductor.register_candidate("scaled_mm", wrapped("wrong", fused.scaled_mm, change), lambda call: True)
    with pytest.warns(qinductor.QinductorWarning, match=f"tests::wrong is left out .* {fault}"):
        assert run_layer().layers[0].kernel != "tests::wrong"


def test_a_right_op_still_wins_beside_a_wrong_one(registered_ops_win):
    for name, change in (("right", lambda y: y), ("opposite", torch.neg)):
        qinductor.register_candidate("scaled_mm", wrapped(name, fused.scaled_mm, change), lambda call: True)
    with pytest.warns(qinductor.QinductorWarning, match="tests::opposite is left out .* by 200%"):
        assert run_layer().layers[0].kernel == "tests::right"
    assert "lost" not in notes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("depth", [32, 64, 1024, 15360])
def test_the_check_shows_any_term_that_an_op_leaves_out(dtype, depth):
    x, w = (torch.empty(rows, depth, dtype=torch.int8) for rows in (40, 96))
    operands = [torch.empty(40, 1), torch.empty(96), *(torch.empty(n, dtype=dtype) for n in (96, (40, 96)))]
    call = {"x": x, "w": w, "operands": operands, "recipe": "add(rescale(t0, t1, t2, t3), t4)"}
    (call,) = check.examples([call | {"dtype": dtype, "fast_accum": True, "site": 0}])
    expected = [fused.scaled_mm(**call)]
    assert check.fault(expected, expected) is None
    for term in call["x"], *call["operands"][2:]:  # the product, the bias, the residual
        kept = term.clone()
        term.zero_()
        assert "differs" in check.fault([fused.scaled_mm(**call)], expected)
        term.copy_(kept)


def test_the_check_has_negative_activations():
    (call,) = check.examples([{"operands": [torch.empty(40, 64)], "recipe": "t0"}])
    assert call["operands"][0].min() < -1


def test_a_predicate_that_returns_nothing_is_noted():
    qinductor.register_candidate("quantize", wrapped("mute", fused.quantize), lambda call: None)
    run_layer()
    assert "tests::mute declined quantize: its predicate returned None" in notes()


def test_an_op_with_two_results_serves_any_number_of_rows(registered_ops_win):
    qinductor.register_candidate("quantize", op := wrapped("rows", fused.quantize), lambda call: True)
    layer = torch.nn.Linear(64, 96, device=DEVICE)
    run = compiled(layer, dynamic=True, scheme="int8")
    for rows in (40, 70):
        x, op.calls = torch.randn(rows, 64, device=DEVICE), 0
        assert_rows_close(run(x), layer(x), SQNR["int8"])
    assert (op.calls, qinductor.report().graphs) == (1, 1)


def test_a_users_ops_run_a_convolution_and_its_norm(registered_ops_win):
    for name in ("quantize", "map_rows", "scaled_conv"):
        qinductor.register_candidate(name, wrapped(name, getattr(fused, name)), lambda call: True)
    layers = torch.nn.GroupNorm(4, 32), torch.nn.SiLU(), torch.nn.Conv2d(32, 32, 3, padding=1)
    block, x = torch.nn.Sequential(*layers).to(DEVICE), torch.randn(2, 32, 12, 12, device=DEVICE)
    assert sqnr(compiled(block, scheme="int8", conv=True, strict=True)(x), block(x)) > 30
    assert qinductor.report().layers[0].kernel == "tests::scaled_conv"
    assert all(kernel.choice.startswith("tests::") for kernel in qinductor.report().kernels)


def test_a_users_ops_run_both_block_ops_of_a_single_block(registered_ops_win):
    for name in ("ssb_prepare", "ssb_finish"):
        qinductor.register_candidate(name, wrapped(name, getattr(block_ops, name)), lambda call: True)
    block, arguments, residuals = flux_block("diffusers", "single", heads=3, head_dim=24, device=DEVICE)
    assert_block_agrees(compiled(block, scheme="int8"), block, arguments, residuals, 25)
    report = qinductor.report()
    assert [kernel.choice for kernel in report.kernels] == ["tests::ssb_prepare", "tests::ssb_finish"]
    kernels = {layer.name: layer.kernel for layer in report.layers}
    assert (kernels["attn.to_v"], kernels["proj_mlp"]) == ("tests::ssb_prepare", "tests::ssb_finish")


@pytest.mark.parametrize("off", [{"cuda_ops": False}, {"tile": "64,64,64,8,4,3"}], ids=str)
def test_the_option_and_a_pinned_tile_turn_registered_ops_off(registered_ops_win, off):
    EXAMPLE["register"]()
    assert not run_layer(**off).layers[0].kernel.startswith((NAME, "cuda"))
    assert f"{NAME} is offered nothing" in notes()


def test_a_removed_op_is_offered_nothing(registered_ops_win):
    EXAMPLE["register"]()
    EXAMPLE["register"]().remove()
    assert run_layer().layers[0].kernel != NAME


def test_an_op_gets_no_call_with_an_argument_that_it_would_ignore():
    verdict = EXAMPLE["register"]().verdict
    call = dict.fromkeys(parameter.name for parameter in fused.scaled_mm._schema.arguments)
    assert verdict(call | {"w_blocks": torch.ones(1)}) == "it has no argument `w_blocks`"


@torch.library.custom_op("tests::misnamed", mutates_args=())
def misnamed(weight: Tensor) -> Tensor:
    return weight.clone()


@torch.library.custom_op("tests::in_place", mutates_args=["x"])
def in_place(x: Tensor) -> None:
    x.zero_()


@torch.library.custom_op("tests::listed", mutates_args=())
def listed(operands: list[Tensor]) -> list[Tensor]:
    return [x.clone() for x in operands]


@pytest.mark.parametrize(
    ("target", "op", "error", "message"),
    [
        ("linear", misnamed, ValueError, "use one of quantize, scaled_mm"),
        ("scaled_mm", torch.mm, TypeError, "an op of `torch.library`"),
        ("scaled_mm", misnamed, ValueError, "has the argument `weight`, but those of scaled_mm are x, w"),
        ("scaled_mm", in_place, ValueError, "must neither write `x`"),
        ("quantize", listed, ValueError, "quantize has 2 results, but tests::listed declares 1"),
    ],
)
def test_a_bad_registration_says_what_is_wrong(target, op, error, message):
    with pytest.raises(error, match=message):
        qinductor.register_candidate(target, op, lambda call: True)


@pytest.mark.parametrize(
    ("card", "options", "no_nvrtc", "reason"),
    [
        ("sm_89", {}, None, "the CUDA GEMM is for sm_90, not sm_89"),
        ("sm_90", {}, "NVRTC cannot be loaded", "NVRTC cannot be loaded"),
        ("sm_90", {"cuda_ops": False}, None, "the option `cuda_ops` is off"),
    ],
)
def test_without_the_cuda_gemm_the_report_says_why(pretend, monkeypatch, card, options, no_nvrtc, reason):
    monkeypatch.setattr(nvrtc, "why_unavailable", lambda: no_nvrtc)
    pretend(hardware.Target(card))  # without Triton, so that the definitions run
    with pytest.warns(qinductor.QinductorWarning, match="Triton is not installed"):
        run_layer(fx_graph_cache=False, **options)
    assert f"without CUDA ops: {reason}" in notes()
