"""What the scheme ``auto`` picks on each card, through each way in."""

from types import SimpleNamespace

import pytest
import torch
from helpers import Rewriter
from safetensors.torch import save_file
from torch import nn

import qinductor
from qinductor.autotune import tuning
from qinductor.cli import doctor
from qinductor.hardware import Target
from qinductor.lowerings import library
from qinductor.passes.diagnostics.idle import idle_options

NEW, OLD = (3, 7), (3, 6)
H100 = Target("sm_90", 132, 232448, OLD)
# The card, its Triton, and the schemes of a linear layer and of a convolution.
PICKS = [
    ("sm_80", OLD, "int8", "int8"),
    ("sm_86", OLD, "int8", "int8"),
    ("sm_89", OLD, "int8", "fp8"),
    ("sm_90", OLD, "int8", "fp8"),
    ("sm_100", OLD, "int8", "fp8"),
    ("sm_103", OLD, "fp8", "fp8"),
    ("sm_107", OLD, "fp8", "fp8"),
    ("sm_120", OLD, "int8", "fp8"),
    ("sm_121", OLD, "int8", "fp8"),
    ("sm_130", OLD, "fp8", "fp8"),
    ("gfx942", NEW, "int8", "fp8"),
    ("gfx942", OLD, "fp8", "fp8"),
    ("gfx950", NEW, "int8", "fp8"),
    ("gfx950", OLD, "fp8", "fp8"),
    ("gfx1100", NEW, "int8", "int8"),
    ("gfx1100", OLD, "int8", "int8"),
    ("gfx1201", NEW, "int8", "fp8"),
    ("gfx1201", OLD, "fp8", "fp8"),
    ("gfx1250", NEW, "fp8", "fp8"),
    ("cpu", OLD, "int8", "int8"),
]


class Decider(Rewriter):
    """Runs the passes, and then the graph as it was: the card's kernels cannot run on the CPU's tensors."""

    def backend(self, gm, example_inputs):
        super().backend(gm, example_inputs)
        return gm


def both_kinds():
    return nn.Sequential(nn.Linear(16, 16), nn.Conv2d(16, 16, 3))


def image():
    return torch.randn(1, 16, 16, 16)


def stored_schemes(model):
    return [layer.stored_weight.layout.name for layer in model]


@pytest.mark.parametrize(("name", "triton", "linear", "conv"), PICKS)
def test_what_quantize_picks(pretend, name, triton, linear, conv):
    pretend(Target(name, triton=triton))
    model = qinductor.quantize_(both_kinds(), conv=True, min_features=0)
    assert stored_schemes(model) == [linear, conv]
    assert (model[0].stored_weight.layout.rotation > 1) == (linear == "int8")


@pytest.mark.parametrize(
    ("name", "triton", "linear", "conv"), [x for x in PICKS if x[0] in ("sm_86", "sm_90", "sm_103", "gfx942")]
)
def test_what_the_backend_picks(pretend, name, triton, linear, conv):
    pretend(Target(name, triton=triton))
    run = Decider(both_kinds(), conv=True)
    run(image())
    assert list(run.layers.values()) == [linear, conv]


@pytest.mark.parametrize("name", ["sm_75", "gfx90a", "gfx1030", "mps"])
def test_a_device_without_a_fast_gemm_gets_none(pretend, name):
    pretend(Target(name, triton=NEW))
    run = Decider(both_kinds(), conv=True)
    run(image())
    linear, conv = run.layers.values()
    assert linear == conv
    assert linear.startswith("scheme 'auto' picks 'none'")
    assert name in linear


def test_load_tune_and_doctor_pick_alike(pretend, monkeypatch, tmp_path):
    pretend(H100)
    save_file(both_kinds().state_dict(), path := tmp_path / "float.safetensors")
    model = qinductor.load_(both_kinds(), path, scheme="auto", conv=True, min_features=0)
    assert stored_schemes(model) == ["int8", "fp8"]
    assert tuning.Tuner([(128, 128, 128)]).layout(torch.device("cpu")).name == "int8"
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "H100")
    facts = dict(doctor._facts([torch.device("cpu")]))
    assert facts["cpu"] == "H100 (sm_90): scheme 'auto' picks 'int8', and 'fp8' for convolutions"


@pytest.mark.parametrize(("option", "heeded"), [("fast_accum", [False, True]), ("rotate", [True, False])])
def test_an_option_of_one_scheme_has_no_effect_where_auto_picks_the_other(pretend, option, heeded):
    pretend(H100)
    for layer, has_effect in zip(both_kinds(), heeded, strict=True):
        run = Decider(layer, conv=True, **{option: False})
        run(image())
        assert (f"{option}=False" not in idle_options(run.graphs[-1].context, {})) == has_effect


def test_windows_is_offered_no_fp8_gemm_of_torchs(monkeypatch):
    def offered():
        return [library.accepts(H100, codes, 64, 64, torch.bfloat16) for codes in (H100.fp8, torch.int8)]

    assert offered() == [True, True]
    monkeypatch.setattr(library, "sys", SimpleNamespace(platform="win32"))
    assert offered() == [False, True]


def test_sm_121_scales_blocks_only_with_a_triton_that_can():
    assert [Target("sm_121", triton=release).has_block_scaling for release in (OLD, NEW)] == [False, True]
