"""Rounding that suits a layer's inputs."""

import copy

import pytest
import torch
from helpers import sqnr
from torch import nn

import qinductor
from qinductor import Layout, QinductorWarning, layouts


def correlated(rows):
    mixing = (
        torch.randn(128, 128, generator=torch.Generator().manual_seed(0))
        * torch.arange(1, 129)[:, None] ** -1.0
    )
    return torch.randn(rows, 128) @ mixing


@pytest.mark.parametrize(
    "scheme", ["asym_w4a8_int8", "w6a8_int8", "nvfp4", "mxfp4", "convrot_w4a4", "offsets"]
)
def test_it_gains_on_other_inputs_and_gives_an_ordinary_layer(scheme, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(layouts, "_registry", dict(layouts._registry))
    qinductor.register_layout(Layout("offsets", "uint3", group=32, offsets=True))
    model, seen, unseen = nn.Sequential(nn.Linear(128, 40, bias=False)), correlated(1000), correlated(100)
    model[0].weight[3] = 0
    expected, options = model(unseen), {"scheme": scheme, "min_features": 0}
    plain = qinductor.quantize_(copy.deepcopy(model), **options)
    qinductor.quantize_(model, run=lambda: [*map(model, seen.chunk(4))], **options)
    assert sqnr(model(unseen), expected) > sqnr(plain(unseen), expected) + 4
    assert model[0].weight_form == plain[0].weight_form
    assert not model[0].weight[3].any()
    qinductor.save(model, tmp_path / "m.safetensors")
    assert bool(recwarn) == (scheme in ("mxfp4", "offsets"))  # which ComfyUI lacks
    assert torch.equal(qinductor.load_(plain, tmp_path / "m.safetensors")(unseen), model(unseen))


@pytest.mark.parametrize("x", [torch.zeros(3, 128), torch.ones(1, 128), torch.full((2, 128), torch.nan)])
def test_inputs_that_tell_nothing_do_no_harm(x):
    model = nn.ModuleList([nn.Linear(128, 40), nn.Linear(128, 40)])
    before = [layer.weight.clone() for layer in model]
    qinductor.quantize_(model, scheme="asym_w4a8_int8", min_features=0, run=lambda: model[0](x))
    assert all(sqnr(layer.weight.clone(), weight) > 19 for layer, weight in zip(model, before, strict=True))
    assert qinductor.report().notes == ["`run` gave 1 no input, so it is rounded to the nearest"]


def test_a_run_that_fails_changes_nothing_and_one_without_effect_warns():
    model = nn.Sequential(nn.Linear(128, 40))
    with pytest.raises(ZeroDivisionError):
        qinductor.quantize_(model, scheme="nvfp4", min_features=0, run=lambda: 1 / 0)
    assert type(model[0]) is nn.Linear
    with pytest.warns(QinductorWarning, match="`run` has no effect"):
        qinductor.quantize_(model, min_features=0, run=lambda: model(torch.ones(128)))
