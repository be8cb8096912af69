"""What users saved with the first release opens whole."""

import pytest
import torch
import vectors
from helpers import sqnr
from safetensors.torch import save_file
from torch import nn

import qinductor

LAYOUTS = ["int8", "fp8", "nvfp4", "asym_w4a8_int8", "quantiles", "int8", "int8", "int8"]


@pytest.fixture
def saved():
    return torch.load(vectors.DATA / "first_release.pt", weights_only=False)


def build():
    return nn.Sequential(*(nn.Linear(64, 8) for _ in range(7)), nn.Conv2d(16, 4, 1), nn.Linear(4, 4))


def assert_whole(model, saved):
    assert [layer.stored_weight.layout.name.removesuffix("_tensorwise") for layer in model[:8]] == LAYOUTS
    for index, (layer, weight) in enumerate(zip(model, saved["weights"], strict=True)):
        torch.testing.assert_close(layer.weight.clone(), weight)
        assert torch.equal(layer.bias, saved["state_dict"][f"{index}.bias"])


def test_a_pickled_model_opens_runs_and_keeps_its_tie(saved):
    model, x = saved["model"], torch.randn(3, 64)
    assert_whole(model, saved)
    del model[1:5], model[3:]
    model[2].weight.zero_()
    assert not model[1].weight.any()
    del model[1:]
    torch.testing.assert_close(model(x), x @ saved["weights"][0].t() + model[0].bias)  # through its hooks


def test_a_pickled_schedule_and_layout_open(saved):
    assert (saved["schedule"].tau, saved["schedule"].cache) == (0.25, False)
    with saved["schedule"].step(0):
        assert saved["schedule"].cache_bytes == 0
    assert saved["layout"] == qinductor.Layout("quantiles", "uint2", group=32, levels=[-1, -0.3, 0.3, 1])


def test_a_state_dict_loads_directly_and_from_a_file(saved, tmp_path):
    model = build()
    qinductor.quantize_(model[:8], scheme="int8", min_features=0, conv=True)
    model.load_state_dict(saved["state_dict"])
    assert_whole(model, saved)
    save_file({name: x.clone() for name, x in saved["state_dict"].items()}, tmp_path / "m.sft")
    assert_whole(qinductor.load_(build(), tmp_path), saved)


def test_a_checkpoint_loads(saved):
    assert_whole(qinductor.load_(build(), vectors.path("first_release")), saved)


@pytest.mark.skipif(not torch.__version__.startswith("2.11."), reason="the pickle holds objects of Dynamo's")
def test_a_pickled_compiled_model_runs_on_the_backend():
    model, x = torch.load(vectors.DATA / "first_release_compiled.pt", weights_only=False), torch.randn(32, 64)
    assert sqnr(model(x), model._orig_mod(x)) > 35
    assert [layer.scheme for layer in qinductor.report().layers] == ["int8"]
