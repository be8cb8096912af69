"""Options, their environment variables, pinned tiles, and what each kind of card is offered."""

import pytest
import torch
from helpers import SQNR, assert_rows_close, compiled, schemes
from torch import nn

import qinductor
from qinductor import hardware
from qinductor.hardware import Target
from qinductor.options import Options
from qinductor.templates import gemm
from qinductor.templates.tiles import Pin, Pins, Tile

H100 = Target("sm_90", 132, 232448, (3, 6))
FLUX = gemm.Problem(4608, 3072, 3072, torch.bfloat16)
PINNED = {
    "BLOCK_M": "32",
    "BLOCK_N": "64",
    "BLOCK_K": "32",
    "GROUP_SIZE_M": "3",
    "NUM_WARPS": "2",
    "NUM_STAGES": "2",
}


def test_the_environment_sets_defaults_and_options_win():
    environ = {
        "QINDUCTOR_SCHEME": "fp8",
        "QINDUCTOR_ROTATE": "0",
        "QINDUCTOR_SKIP": "a.*, b",
        "QINDUCTOR_STRICT": "",
    }
    environ |= {"QINDUCTOR_MIN_FEATURES": "7", "QINDUCTOR_MODE": "reduce-overhead"}
    options = Options.read({"scheme": "int8", "max-autotune": True}, environ)
    assert (options.scheme, options.rotate, options.skip, options.min_features) == (
        "int8",
        False,
        ("a.*", "b"),
        7,
    )
    assert not options.strict
    assert options.inductor == {"triton.cudagraphs": True, "max_autotune": True}


@pytest.mark.parametrize(
    ("given", "environ", "message"),
    [
        ({"shceme": "fp8"}, {}, "nearest valid key is 'scheme'"),
        ({"max_autotnue": True}, {}, "nearest valid key is 'max_autotune'"),
        ({"scheme": "fp4"}, {}, "scheme='fp4': must be one of auto, none, fp8, fp8_block, int8, float8"),
        ({"min_features": -1}, {}, "min_features=-1: must be a whole number"),
        ({"skip": 3}, {}, "skip=3: must be a list of globs"),
        ({"mode": "fast"}, {}, "mode='fast': must be one of default"),
        ({"conv": "2d"}, {}, "must be true or false"),
        ({"attention": "int4"}, {}, "attention='int4': must be one of exact, int8, fp8"),
        ({}, {"QINDUCTOR_FAST_ACCUM": "maybe"}, "QINDUCTOR_FAST_ACCUM='maybe': must be true or false"),
        ({}, {"QINDUCTOR_BLOCK_M": "48"}, "QINDUCTOR_BLOCK_M=48: must be a power of two"),
        ({}, {"QINDUCTOR_BLOCK_K": "16"}, "QINDUCTOR_BLOCK_K=16: must be a power of two from 32"),
        ({}, {"QINDUCTOR_NUM_STAGES": "x"}, "QINDUCTOR_NUM_STAGES=x: must be a whole number"),
        ({}, {"INT8_TRITON_NUM_WARPS": "3"}, "INT8_TRITON_NUM_WARPS=3: must be a power of two"),
    ],
)
def test_a_bad_setting_is_named(given, environ, message):
    with pytest.raises(ValueError, match=message):
        Options.read(given, environ)


@pytest.mark.short
def test_the_one_line_needs_no_options(kernels):
    layer, x = nn.Linear(1024, 1024).to(kernels), torch.randn(3, 1024, device=kernels)
    scheme = hardware.target_of(kernels).auto_scheme
    assert_rows_close(
        torch.compile(layer, backend="qinductor", mode="reduce-overhead")(x), layer(x), SQNR[scheme]
    )
    assert schemes() == [scheme]


def test_disable_gives_stock_inductor(monkeypatch):
    monkeypatch.setenv("QINDUCTOR_DISABLE", "1")
    layer, x = nn.Linear(64, 64), torch.randn(3, 64)
    assert torch.equal(compiled(layer, strict=True)(x), torch.compile(layer)(x))
    assert not qinductor.report().graphs


def test_the_users_own_pass_still_runs():
    seen = []
    compiled(nn.Linear(32, 32), post_grad_custom_pre_pass=seen.append)(torch.randn(3, 32))
    assert len(seen) == 1
    assert schemes() == ["int8"]


@pytest.mark.parametrize(("prefix", "scheme"), [("QINDUCTOR_", "fp8"), ("INT8_TRITON_", "int8")])
def test_variables_pin_the_tile(kernels, monkeypatch, prefix, scheme):
    for name, value in PINNED.items():
        monkeypatch.setenv(prefix + name, value)
    layer, x = nn.Linear(64, 80).to(kernels, torch.bfloat16), torch.randn(130, 64).to(kernels, torch.bfloat16)
    assert_rows_close(compiled(layer, scheme=scheme)(x), layer(x), SQNR[scheme])
    assert qinductor.report().layers[0].kernel == "triton portable 32x64x32 group=3 warps=2 stages=2"


def test_toolkit_variables_keep_their_defaults_and_floors():
    environ = {"INT8_TRITON_BLOCK_M": "1", "INT8_TRITON_NUM_STAGES": "many"}
    with pytest.warns(qinductor.QinductorWarning, match="INT8_TRITON_NUM_STAGES=many"):
        pins = Pins.read(environ)
    assert [candidate.tile for candidate in gemm.candidates(H100, FLUX, pins.int8)] == [
        Tile(16, 128, 64, 8, 4, 4)
    ]
    assert not pins.fp8
    assert not Pins.read(environ | {"INT8_TRITON_AUTOTUNE": "1"}).int8


def test_pinning_a_candidates_tile_gives_that_candidate():
    for candidate in gemm.candidates(H100, FLUX, Pin()):
        assert gemm.candidates(H100, FLUX, Pin(values=tuple(vars(candidate.tile).items()))) == [candidate]


@pytest.mark.parametrize(
    ("values", "why"),
    [({"BLOCK_K": "512", "NUM_STAGES": "9"}, "shared memory"), ({"NUM_WARPS": "1"}, "registers")],
)
def test_a_tile_that_the_card_cannot_hold_names_its_variables(kernels, monkeypatch, values, why):
    for name, value in values.items():
        monkeypatch.setenv(f"QINDUCTOR_{name}", value)
    with pytest.raises(Exception, match=rf"pinned by QINDUCTOR_{next(iter(values))}=.*{why}"):
        compiled(nn.Linear(64, 64).to(kernels))(torch.randn(200, 64, device=kernels))


def test_fp8_on_a_card_without_it_is_one_clear_error(pretend):
    pretend(Target("sm_86", triton=(3, 6)))
    with pytest.raises(Exception, match=r"sm_86 has none\. Use scheme 'auto', which picks 'int8'"):
        compiled(nn.Linear(32, 32), scheme="fp8")(torch.randn(2, 32))


@pytest.mark.parametrize(
    ("target", "features", "kernel", "reason"),
    [
        (Target("gfx1030", triton=(3, 7)), 64, "torch._int_mm", "no safe INT8"),
        (Target("gfx1100", triton=(3, 6)), 64, "torch._int_mm", "needs Triton 3.7"),
        (Target("sm_75", triton=(3, 6)), 64, "torch._int_mm", "no safe INT8"),
        (Target("sm_75", triton=(3, 6)), 60, "PyTorch definition", "no safe INT8"),
    ],
)
def test_no_triton_int8_gemm_where_it_is_unsafe(kernels, pretend, target, features, kernel, reason):
    pretend(target)
    layer, x = nn.Linear(features, 64).to(kernels), torch.randn(20, features, device=kernels)
    with pytest.warns(qinductor.QinductorWarning, match=reason):
        y = compiled(layer, scheme="int8", fx_graph_cache=False)(x)
    assert_rows_close(y, layer(x), SQNR["int8"])
    assert qinductor.report().layers[0].kernel.startswith(kernel)
    assert reason in qinductor.report().layers[0].kernel


def test_a_pin_that_suits_many_rows_is_possible_on_few():
    pin = Pin(values=(("block_m", 128), ("block_n", 256), ("num_warps", 8)))
    (candidate,) = gemm.candidates(H100, gemm.Problem(1, 3072, 3072, torch.bfloat16), pin)
    assert str(candidate.tile) == "128x256x128 group=8 warps=8 stages=4"


@pytest.mark.parametrize(
    "pin", [Pin.of(Tile(128, 256, 128)), Pin(values=(("block_n", 256), ("num_warps", 4)))]
)
def test_a_wide_tile_that_is_pinned_on_four_warps_is_an_error(pin):
    with pytest.raises(qinductor.QinductorError, match=r"NUM_WARPS=4.* too few registers"):
        gemm.candidates(H100, FLUX, pin)


@pytest.mark.parametrize("pin", [Pin.of(Tile(128, 128, 128, num_stages=4)), Pin(values=(("num_warps", 4),))])
def test_a_pin_of_four_warps_holds_where_a_tile_can_keep_it(pin):
    assert [candidate.tile.num_warps for candidate in gemm.candidates(H100, FLUX, pin)] == [4]


def test_the_cpp_wrapper_is_refused_by_name(kernels):
    with pytest.raises(Exception, match="Turn `cpp_wrapper` off"):
        compiled(torch.nn.Linear(64, 64).to(kernels), cpp_wrapper=True)(torch.randn(5, 64, device=kernels))


@pytest.mark.short
@pytest.mark.parametrize(
    ("options", "partitioned"),
    [
        ({}, True),
        ({"mode": "reduce-overhead"}, torch.__version__ >= "2.16"),
        ({"mode": "reduce-overhead", "graph_partition": True}, True),
        ({"mode": "reduce-overhead", "custom_should_partition_ops": ["aten::sort"]}, True),
    ],
)
def test_cuda_graphs_are_not_partitioned_unasked_where_that_loses_part_of_a_cat(options, partitioned):
    seen = []
    spy = {"post_grad_custom_pre_pass": lambda graph: seen.append(torch._inductor.config.graph_partition)}
    compiled(torch.nn.Linear(8, 8), **options, **spy)(torch.randn(2, 8))
    assert seen == [partitioned]
