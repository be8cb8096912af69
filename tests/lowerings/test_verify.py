"""The check of each chosen kernel against its op's definition."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from helpers import SQNR, assert_ran_on_kernels, assert_rows_close, compiled
from torch import nn
from torch._inductor.utils import fresh_cache

import qinductor
from qinductor import hardware
from qinductor.lowerings import select, verify


@pytest.fixture
def checked(monkeypatch):
    """The names of the kernels that are checked."""
    names, fault = [], verify.fault
    monkeypatch.setattr(
        verify, "fault", lambda choice, *rest: names.append(choice.name) or fault(choice, *rest)
    )
    with fresh_cache(), mock.patch.dict(select._winners, clear=True):
        yield names


def spoil(monkeypatch, times):
    """The first few GEMMs that are checked leave their last row unwritten."""
    fault, left = verify.fault, [*range(times)]

    def fault_of_spoilt(choice, inputs, *rest):
        if "quantize" not in choice.name and left:
            left.pop()
            launch = choice.benchmark
            choice = copy.copy(choice)
            choice.benchmark = lambda *args, out: (launch(*args, out=out), out[-1].zero_())
        return fault(choice, inputs, *rest)

    monkeypatch.setattr(verify, "fault", fault_of_spoilt)


def test_only_cards_that_the_kernels_have_not_run_on_check_by_default():
    names = ("sm_86", "sm_90", "sm_120", "gfx1201", "cpu")
    assert [name for name in names if hardware.Target(name).is_untried] == ["sm_86", "sm_120", "gfx1201"]


@pytest.mark.short
@pytest.mark.parametrize("wrong", [1, 99])
def test_a_wrong_kernel_is_dropped_and_reported(kernels, checked, monkeypatch, wrong):
    spoil(monkeypatch, wrong)
    layer, x = nn.Linear(64, 96).to(kernels), torch.randn(70, 64, device=kernels)
    with pytest.warns(qinductor.QinductorWarning, match="scaled_mm on .* is dropped: its result differs"):
        assert_rows_close(compiled(layer, scheme="int8", check_kernels=True)(x), layer(x), SQNR["int8"])
    report = qinductor.report()
    assert ("no kernel passed" in report.layers[0].kernel) == (wrong > 1)
    assert not [message for message in report.warnings if report.layers[0].kernel in message]


@pytest.mark.parametrize("scheme", ["int8", "nvfp4"])
def test_right_kernels_pass_and_are_checked_once(kernels, checked, scheme):
    model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)).to(kernels)
    qinductor.quantize_(model, scheme=scheme, min_features=0)
    compiled(model, check_kernels=True)(torch.randn(2, 140, 64, device=kernels))
    assert_ran_on_kernels()
    assert len(checked) == len(qinductor.report().kernels) // 2 > 1


def test_attention_under_a_mask_passes(kernels, checked):
    q, k, v = torch.randn(3, 1, 2, 150, 32, device=kernels).bfloat16()
    mask = torch.arange(150, device=kernels)[None] < 140
    compiled(lambda *args: F.scaled_dot_product_attention(*args), attention="int8", check_kernels=True)(
        q, k, v, mask
    )
    assert_ran_on_kernels()
    assert any("attend" in name for name in checked)
