"""``qinductor inspect`` and ``qinductor convert``."""

import json

import pytest
import torch
import vectors
from helpers import sqnr
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from vectors import Stack

import qinductor
from qinductor import cli
from qinductor.checkpoints import container
from qinductor.layouts import Layout

DIMS = [512, 4096, 64, 8]


@pytest.fixture
def floats(tmp_path):
    model = Stack(DIMS).bfloat16()
    save_file(
        model.state_dict() | {"embed_tokens.weight": torch.ones(64, 64)},
        tmp_path / "in.safetensors",
        {"licence": "kept"},
    )
    return model, tmp_path / "in.safetensors"


def convert(source, target, scheme, *more):
    return cli.main(["convert", str(source), str(target), "--scheme", scheme, "--min-features", "64", *more])


def test_inspect_lists_layers_layouts_and_sizes(capsys):
    assert cli.main(["inspect", str(vectors.path("ckpt_mixed")), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["layouts"]["int8_tensorwise"]["layers"] == 3
    assert facts["layers"][5] == {
        "name": "layers.5",
        "layout": "convrot_w4a4",
        "shape": [256, 64],
        "bytes": 256 * 32 + 256 * 4 + 51,
        "rotation": 64,
        "error": None,
    }
    assert cli.main(["inspect", str(vectors.path("ckpt_sdnq"))]) == 0
    printed = capsys.readouterr().out
    assert "sdnq_uint4" in printed
    assert "5 of 6 layers are quantized" in printed


def test_inspect_tells_what_it_cannot_read(tmp_path, capsys):
    save_file(
        {"a.weight": torch.ones(2, 2), "a.comfy_quant": vectors.marker(format="new")}, tmp_path / "a.sft"
    )
    assert cli.main(["inspect", str(tmp_path / "a.sft")]) == 1
    assert "its format 'new' is unknown" in capsys.readouterr().out
    assert cli.main(["inspect", str(tmp_path / "none.sft")]) == 1
    assert "No such file" in capsys.readouterr().err


@pytest.mark.parametrize("scheme", ["nvfp4", "int8"])
def test_convert_streams_and_gives_what_quantizing_the_model_gives(
    floats, tmp_path, capsys, monkeypatch, scheme
):
    (model, source), target, sizes, load = floats, tmp_path / "out.safetensors", [], container.Entry.load
    with monkeypatch.context() as patch:
        patch.setattr(
            container.Entry,
            "load",
            lambda self, device="cpu": sizes.append(self.nbytes * (device == "cpu")) or load(self, device),
        )
        assert convert(source, target, scheme) == 0
    assert max(sizes) <= model.layers[0].weight.nbytes / 16
    printed = capsys.readouterr()
    assert "100%" in printed.err
    assert "2 layers in" in printed.out
    assert "1 left as they were: named like an embedding" in printed.out
    with safe_open(target, "pt") as file:
        assert file.metadata()["licence"] == "kept"

    x = torch.randn(4, 512).bfloat16()
    loaded = qinductor.load_(Stack(DIMS).bfloat16(), target, ignore="embed_tokens")
    assert torch.equal(loaded(x), qinductor.quantize_(model, scheme=scheme, min_features=64)(x))


def test_convert_takes_quantized_files_and_warns_of_comfyui(tmp_path, capsys):
    assert (
        convert(
            vectors.path("ckpt_mixed"),
            tmp_path / "out.sft",
            "fp8_block",
            "--min-features",
            "0",
            "--skip",
            "layers.5",
        )
        == 0
    )
    assert "ComfyUI will not load" in capsys.readouterr().err
    before, after = (
        qinductor.load_(vectors.stack_for("ckpt_mixed"), path)
        for path in (vectors.path("ckpt_mixed"), tmp_path / "out.sft")
    )
    assert all(
        sqnr(b.weight.clone(), a.weight.clone()) > 29
        for a, b in zip(before.layers, after.layers, strict=True)
    )
    assert torch.equal(
        load_file(tmp_path / "out.sft")["layers.5.weight"], vectors.tensors("ckpt_mixed")["layers.5.weight"]
    )


def test_convert_never_harms_a_file(floats, tmp_path, capsys, monkeypatch):
    _, source = floats
    before, link, target = source.read_bytes(), tmp_path / "link.safetensors", tmp_path / "out.safetensors"
    link.hardlink_to(source)
    assert convert(source, link, "int8") == 1
    assert "is the input" in capsys.readouterr().err
    (config := tmp_path / "config.json").write_text("{}")
    assert convert(source, config, "int8") == 1
    assert convert(source, target, "int8", "--min-features", "9999") == 1
    assert "no layer" in capsys.readouterr().err

    def interrupted(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(Layout, "encode", interrupted)
    assert convert(source, target, "int8") == 130
    assert sorted(tmp_path.iterdir()) == [config, source, link]
    assert source.read_bytes() == before
