"""``qinductor tune``, and the option that pins a tile."""

import pytest
import torch
from helpers import SQNR, assert_rows_close, compiled
from torch import nn

import qinductor
from qinductor import cli
from qinductor.autotune import tuning
from qinductor.options import Options
from qinductor.templates.tiles import Tile

QUICK = ["--warmup", "1", "--iterations", "2"]


@pytest.fixture
def kernels(kernels, monkeypatch):
    """Without a GPU, the command times Triton's interpreter."""
    if kernels.type == "cpu":
        monkeypatch.setattr(tuning, "require_gpu", lambda device: None)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "the CPU")
        monkeypatch.setattr(tuning, "_captured", lambda call, device: call)
    return kernels


def kernel_of(device, **options):
    layer, x = nn.Linear(64, 80).to(device, torch.bfloat16), torch.randn(130, 64).to(device, torch.bfloat16)
    assert_rows_close(compiled(layer, **options)(x), layer(x), SQNR[options["scheme"]])
    return qinductor.report().layers[-1].kernel


@pytest.mark.parametrize(("scheme", "scale"), [("int8", "scalar"), ("fp8", "row")])
def test_it_ranks_right_tiles_and_its_lines_pin_the_best(kernels, capsys, monkeypatch, scheme, scale):
    monkeypatch.setenv("QINDUCTOR_BLOCK_M", "32")
    own = ["--tile", "32,64,32,3,2,2", "--tile", "512x512x512 group=1 warps=4 stages=9"]
    assert not cli.main(
        ["tune", "--shape", "130x72x64", "--scheme", scheme, "--weight-scale", scale, *own, *QUICK]
    )
    lines = capsys.readouterr().out.splitlines()
    right = [line for line in lines if line.endswith("right")]
    assert [line.split()[0] for line in right] == [str(rank + 1) for rank in range(len(right))]
    assert sorted(times := [float(line.split()[-2]) for line in right]) == times
    for tile in ("32x64x32 group=3", "32x128x64 group=8", "128x128x128", "no pin"):
        assert any(tile in line for line in right)
    assert any("512x512x512" in line and "impossible" in line for line in lines)

    variables = dict(line.split("=") for line in lines if line.startswith(("QINDUCTOR_", "INT8_TRITON_")))
    assert len(variables) == (12 if scheme == "int8" else 6)
    monkeypatch.delenv("QINDUCTOR_BLOCK_M")
    for name, value in list(variables.items())[-6:]:
        monkeypatch.setenv(name, value)
    best = next(line for line in right if "no pin" not in line)
    assert " ".join(best.split()[1:5]) in kernel_of(kernels, scheme=scheme)


def test_a_tile_is_never_ranked_under_fewer_warps_than_it_needs(kernels, capsys):
    arguments = ["--shape", "130x72x64", "--scheme", "int8", "--tile", "128,256,128,8,4,3", *QUICK]
    assert not cli.main(["tune", *arguments])
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "128x256x128" in line)
    assert "warps=4" in line
    assert "impossible" in line
    assert line.endswith("too few registers")


def test_a_tile_with_a_wrong_row_is_not_ranked(kernels, monkeypatch):
    own, compile_calls = Tile(32, 64, 32, 3, 2, 2), tuning.compile_calls

    def spoiled(*arguments):
        run, row = compile_calls(*arguments), torch.tensor([7], device=kernels)
        return (lambda: [run()[0].index_fill_(0, row, 0)]) if arguments[-1].pins.int8 else run

    monkeypatch.setattr(tuning, "compile_calls", spoiled)
    monkeypatch.setattr(tuning.gemm, "_FEW_ROWS", [own])
    timings = tuning.Tuner([(9, 32, 32)], "int8", iterations=1).rank(kernels, [own])
    assert [(timing.tile, timing.fault) for timing in timings] == [
        (None, None),
        (own, "wrong at 9 x 32 x 32: its result differs from qinductor's by 100%"),
    ]
    with pytest.raises(qinductor.QinductorError, match="no tile gave a right result"):
        tuning.winner(timings)


def test_a_tile_that_triton_refuses_is_listed_and_the_others_are_still_timed(kernels, monkeypatch):
    own, compile_calls = Tile(32, 64, 32, 3, 2, 2), tuning.compile_calls

    def refuse(*_):
        raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(
        tuning, "compile_calls", lambda *args: refuse if args[-1].pins.int8 else compile_calls(*args)
    )
    best, *others = tuning.Tuner([(9, 32, 32)], "int8", iterations=1).rank(kernels, [own])
    assert (best.tile, len(best.microseconds)) == (None, 1)
    assert {timing.fault for timing in others} == {"failed: RuntimeError: out of resource: shared memory"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "4608x3072"], "must be M, N and K"),
        (["--shape", "0x8x8"], "must be 1 or more"),
        (["--iterations", "0"], "must be 1 or more"),
        (["--tile", "128,128"], "six whole numbers"),
        (["--tile", "128,128,64,8,-4,4"], "six whole numbers"),
        (["--tile", "48,128,64,8,4,4"], "BLOCK_M=48: must be a power of two"),
    ],
)
def test_bad_arguments_are_named(capsys, arguments, message):
    assert cli.main(["tune", *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_says_so(capsys):
    assert cli.main(["tune"]) == 1
    assert "tuned on a GPU, and there is none" in capsys.readouterr().err


def test_no_tile_is_ranked_on_the_cpu():
    with pytest.raises(qinductor.QinductorError, match="tuned on a GPU"):
        tuning.Tuner([(9, 32, 32)]).rank(torch.device("cpu"))


def test_the_option_pins_one_model_and_comes_before_the_variables(kernels, monkeypatch):
    monkeypatch.setenv("QINDUCTOR_BLOCK_M", "16")
    assert kernel_of(kernels, scheme="int8", tile=(32, 64, 32, 3, 2, 2)).endswith(
        "32x64x32 group=3 warps=2 stages=2"
    )
    assert " 16x" in kernel_of(kernels, scheme="int8")
    pins = Options.read({"tile": "32x64x32 group=3 warps=2 stages=2"}, {"INT8_TRITON_AUTOTUNE": "1"}).pins
    assert (bool(pins.fp8), bool(pins.int8)) == (True, False)
