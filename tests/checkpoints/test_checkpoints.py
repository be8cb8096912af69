"""Whole files: ``load_``, ``save`` and ``read_checkpoint``."""

import errno
import json
import os
import pickle

import pytest
import torch
import vectors
from helpers import Rewriter, sqnr
from models import tiny_llama
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from vectors import Stack, marker

import qinductor
from qinductor import CheckpointError, QinductorWarning
from qinductor.checkpoints import container
from qinductor.hardware import Target

FP8 = torch.float8_e4m3fn


@pytest.fixture
def file(tmp_path):
    def write(tensors, name="model.safetensors", **metadata):
        save_file({key: value.clone() for key, value in tensors.items()}, tmp_path / name, metadata or None)
        return tmp_path / name

    return write


def snapshot(model):
    return {
        name: (type(module), [t.flatten().view(torch.uint8).tolist() for t in module.state_dict().values()])
        for name, module in model.named_modules()
    }


@pytest.mark.short
@pytest.mark.parametrize(
    "name", ["mixed", "mixed_header", "legacy_scaled_fp8", "legacy_scaled_fp8_fullprec", "plain_fp8"]
)
def test_whole_checkpoints_give_upstreams_output(name):
    path, name = vectors.path(f"ckpt_{name}"), f"ckpt_{name}".removesuffix("_header")
    reference = vectors.tensors(f"{name}.ref")
    x = reference["x"].float()
    exact = qinductor.load_(vectors.stack_for(name), path, activations="float")
    assert sqnr(exact(x), reference["y_dequant_f32"]) > 90
    assert sqnr(Rewriter(exact)(x), reference["y_dequant_f32"]) > 90
    # On the mixed file, upstream's own two precisions are 18 dB apart.
    model = qinductor.load_(vectors.stack_for(name), path)
    assert sqnr(model(x), reference["y_f32"]) > (14 if "mixed" in name else 26)
    run = Rewriter(model)
    assert sqnr(run(x), reference["y_f32"]) > (14 if "mixed" in name else 24)
    assert len([op for op, _ in run.ops if op == "scaled_mm"]) >= len(model.layers) - 2


@pytest.mark.short
def test_a_bfl_file_goes_into_diffusers_flux_and_back_without_new_codes(tmp_path):
    original, reference = vectors.tensors("ckpt_flux_tiny"), vectors.tensors("ckpt_flux_tiny.ref")
    exact = qinductor.load_(vectors.tiny_flux(), vectors.path("ckpt_flux_tiny"), activations="float")
    assert sqnr(exact(**vectors.flux_inputs()).sample, reference["y_dequant_f32"]) > 80

    model = qinductor.load_(vectors.tiny_flux(), vectors.path("ckpt_flux_tiny"))
    run = Rewriter(model)
    assert sqnr(run(**vectors.flux_inputs()).sample, reference["y_f32"]) > 25
    assert run.layers["transformer_blocks.0.attn.add_k_proj"] == "nvfp4"
    assert run.layers["x_embedder"] == "left in float by quantize_ or by the checkpoint"
    assert run.fusions["gelu+concat+quantize"] == 1
    assert run.fusions["shared quantize"] >= 2

    qinductor.save(model.bfloat16(), tmp_path / "flux.safetensors")
    written = load_file(tmp_path / "flux.safetensors")
    assert written.keys() == original.keys()
    for name in (name for name in original if not name.endswith("comfy_quant")):
        assert torch.equal(
            written[name].flatten().view(torch.uint8), original[name].flatten().view(torch.uint8)
        )


def test_diffusers_flux_keeps_its_names_if_its_layers_cannot_be_joined(tmp_path):
    model = qinductor.quantize_(vectors.tiny_flux("cpu"), scheme="float8_e4m3fn", min_features=0)
    with pytest.warns(QinductorWarning, match="keeps diffusers' names"):
        qinductor.save(model, tmp_path / "flux.safetensors")
    assert snapshot(qinductor.load_(vectors.tiny_flux(), tmp_path / "flux.safetensors")) == snapshot(model)


def test_the_first_version_of_our_own_format_opens():
    checkpoint = qinductor.read_checkpoint(vectors.path("own_format_1"))
    layers = [name for name in checkpoint if name.endswith(".weight")]
    assert len(layers) == 6
    for name in layers:
        torch.testing.assert_close(
            checkpoint[name].dequantize(), checkpoint[name.replace("weight", "expected")]
        )


def test_a_header_is_padded_with_spaces_and_as_in_the_safetensors_package_with_nothing_else(tmp_path):
    model, path = qinductor.quantize_(nn.Linear(64, 64), scheme="int8", min_features=0), tmp_path / "m.sft"
    qinductor.save(model, path)
    whole = path.read_bytes()
    end = 8 + int.from_bytes(whole[:8], "little")
    assert whole[:end].endswith(b" ")
    qinductor.save(qinductor.load_(nn.Linear(64, 64), path), path)
    assert path.read_bytes() == whole
    path.write_bytes(whole[:end].rstrip().ljust(end, b"\0") + whole[end:])
    for read, error in ((qinductor.read_checkpoint, CheckpointError), (load_file, SafetensorError)):
        with pytest.raises(error, match="valid JSON"):
            read(path)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "any.thing."])
@pytest.mark.parametrize("input_scale", [False, True])
@pytest.mark.parametrize(
    "spelling", ["raw", "legacy", "unmarked", "marker", "header", "header without prefix"]
)
def test_every_spelling_of_fp8_gives_the_same_weight(file, spelling, input_scale, prefix):
    weight = torch.randn(8, 16).to(FP8).float().clamp(-2, 2)
    weight[weight.abs() < 0.1] = 0
    names = ("scale_weight", "scale_input") if spelling == "legacy" else ("weight_scale", "input_scale")
    tensors = {"0.weight": (weight * 4).to(FP8), f"0.{names[0]}": torch.tensor(0.25)}
    tensors = {"0.weight": weight.to(FP8)} if spelling == "raw" else tensors
    tensors |= {f"0.{names[1]}": torch.tensor(0.5)} if input_scale else {}
    tensors |= {
        "legacy": {"scaled_fp8": torch.zeros(0)},
        "marker": {"0.comfy_quant": marker(format="float8_e4m3fn")},
    }.get(spelling, {})
    layers = {("" if "without" in spelling else prefix) + "0": {"format": "float8_e4m3fn"}}
    header = {"_quantization_metadata": json.dumps({"layers": layers})} if "header" in spelling else {}
    path = file(
        {prefix + name: tensor for name, tensor in tensors.items()} | {"vae.x": weight}, "a.sft", **header
    )
    layer = qinductor.load_(nn.Sequential(nn.Linear(16, 8, False)), path)[0]
    assert torch.equal(layer.weight, weight)
    static = input_scale or spelling not in ("raw", "unmarked")
    assert layer.stored_weight.activations == ("static" if static else "dynamic")


def test_a_legacy_file_is_believed_about_its_dtype_and_the_header_over_a_marker(file):
    weight = torch.randn(8, 16).to(torch.float8_e5m2)
    legacy = file({"a.weight": weight, "a.scale_weight": torch.tensor(2.0), "scaled_fp8": torch.zeros(2)})
    assert torch.equal(qinductor.read_checkpoint(legacy)["a.weight"].dequantize(), weight.float() * 2)
    tensors = {
        "a.weight": torch.ones(8, 16, dtype=torch.int8),
        "a.weight_scale": torch.ones(8, 1),
        "a.comfy_quant": marker(format="int8_tensorwise"),
    }
    layers = {"a": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}}
    both = file(tensors, _quantization_metadata=json.dumps({"layers": layers}))
    assert qinductor.read_checkpoint(both)["a.weight"].layout.rotation == 16


def codes(*shape, dtype=FP8):
    return torch.zeros(shape, dtype=torch.uint8).view(dtype)


ONE = torch.tensor(1.0)
BAD_LAYERS = {
    "format 'int8_blockwise' is unknown": {
        "weight": codes(128, 64),
        "comfy_quant": marker(format="int8_blockwise"),
    },
    "not valid JSON": {"weight": codes(128, 64), "comfy_quant": marker()[:1]},
    "weight_scale is missing": {"weight": codes(128, 64), "comfy_quant": marker(format="float8_e4m3fn")},
    "fit both ComfyUI's layout and ModelOpt's": {
        "weight": codes(128, 32, dtype=torch.uint8),
        "weight_scale": codes(128, 4),
        "weight_scale_2": ONE,
    },
    "its weight_scale_inv has the shape": {"weight": codes(128, 64), "weight_scale_inv": torch.ones(2, 1)},
    "no use for its scales": {"weight": codes(128, 64), "scales": ONE},
    "no use for its weight.scale": {"weight": codes(128, 64), "weight.scale": ONE},
    "no use for its scale_weight": {"weight": codes(128, 64), "weight_scale": ONE, "scale_weight": ONE},
    "torch.float32 with weight_scale tells no format": {"weight": torch.ones(128, 64), "weight_scale": ONE},
    "must be torch.float8_e4m3fn": {
        "weight": codes(128, 64, dtype=torch.uint8),
        "weight_scale": ONE,
        "comfy_quant": marker(format="float8_e4m3fn"),
    },
    r"weight_scale has the shape \[64\]": {"weight": codes(128, 64), "weight_scale": torch.ones(64)},
    "256 is not a power of 4 that divides 64": {
        "weight": codes(128, 64, dtype=torch.int8),
        "weight_scale": torch.ones(128, 1),
        "comfy_quant": marker(format="int8_tensorwise", convrot=True),
    },
    "saved by a newer qinductor": {
        "weight": codes(128, 64),
        "comfy_quant": marker(format="qinductor", version=2),
    },
}


@pytest.mark.parametrize("message", BAD_LAYERS)
def test_a_layer_in_doubt_is_an_error_that_names_it(file, message):
    path = file(
        {"0.weight": torch.ones(64, 8)}
        | {f"1.{name}": tensor for name, tensor in BAD_LAYERS[message].items()}
    )
    model = nn.Sequential(nn.Linear(8, 64, False), nn.Linear(64, 128, False))
    before = snapshot(model)
    for call in (lambda: qinductor.load_(model, path), lambda: qinductor.read_checkpoint(path)):
        with pytest.raises(CheckpointError, match=f"cannot read 1.weight: .*{message}"):
            call()
    assert snapshot(model) == before


WHOLE = vectors.path("ckpt_mixed").read_bytes()
BAD_FILES = {
    "cut off: it has": WHOLE[:-1],
    "cut off within its header": WHOLE[:100],
    "at 0 bytes": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "a pickle": pickle.dumps({"weight": [0.0] * 99}),
    "zip archive": b"PK\x03\x04" + bytes(99),
    "the limit is 100 MB": (2**40).to_bytes(8, "little") + b"{",
    "not valid JSON": (4).to_bytes(8, "little") + b"{{{{",
    "a wrong size": WHOLE.replace(b"[72,48]", b"[72,49]"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_a_clear_error(tmp_path, message):
    (tmp_path / "a.safetensors").write_bytes(BAD_FILES[message])
    with pytest.raises(CheckpointError, match=f"a.safetensors.*{message}"):
        qinductor.load_(vectors.stack_for("ckpt_mixed"), tmp_path / "a.safetensors")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model.layers.append(nn.Linear(2, 2)), "lacks layers.10.weight, layers.10.bias"),
        (lambda model: model.layers.pop(9), "no place for layers.9"),
        (
            lambda model: model.layers.__setitem__(7, nn.Linear(48, 32)),
            r"layers.7.weight: .*\[48, 32\], and must have \[32, 48\]",
        ),
        (
            lambda model: setattr(model, "norm", nn.LayerNorm(11)),
            r"norm.weight: .*\[10\], and the model's has \[11\]",
        ),
        (
            lambda model: model.register_buffer("table", torch.ones(1, device="meta"), False),
            "table would stay on the meta",
        ),
    ],
)
def test_a_model_that_does_not_fit_is_left_alone(change, message):
    model = vectors.stack_for("ckpt_mixed", device="cpu")
    change(model)
    before = snapshot(model)
    with pytest.raises(CheckpointError, match=message):
        qinductor.load_(model, vectors.path("ckpt_mixed"))
    assert snapshot(model) == before


def test_a_header_for_other_names_is_not_passed_over(file):
    tensors = {"ours.a.weight": codes(8, 16, dtype=torch.int8), "ours.a.weight_scale": torch.ones(8, 1)}
    layers = {"theirs.a": {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}}
    with pytest.raises(CheckpointError, match=r"describes theirs\.a\.weight, which is not in the file"):
        qinductor.read_checkpoint(file(tensors, _quantization_metadata=json.dumps({"layers": layers})))


def test_a_scheme_that_cannot_apply_changes_nothing(file, pretend):
    model, path = Stack([32, 32]), file(Stack([32, 32]).state_dict())
    before = snapshot(model)
    with pytest.raises(qinductor.QinductorError, match="no layer is quantized"):
        qinductor.load_(model, path, scheme="int8", strict=True)
    pretend(Target("sm_86"))
    with pytest.raises(qinductor.QinductorError, match="sm_86 has none"):
        qinductor.load_(model, path, scheme="fp8", min_features=0)
    assert snapshot(model) == before


def test_a_tied_language_model_loads_into_empty_weights(tmp_path):
    from accelerate import init_empty_weights

    model, tokens = tiny_llama(tie_word_embeddings=True, vocab_size=50), torch.randint(50, (1, 5))
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    with init_empty_weights():
        empty = tiny_llama(tie_word_embeddings=True, vocab_size=50)
    qinductor.load_(empty, tmp_path, scheme="int8", min_features=0)
    assert empty.lm_head.weight is empty.model.embed_tokens.weight
    assert torch.equal(empty(tokens).logits, qinductor.quantize_(model, min_features=0)(tokens).logits)


def test_codes_without_a_scale_are_not_taken_for_floats(file):
    with pytest.raises(CheckpointError, match=r"torch\.int8 without a scale"):
        qinductor.load_(nn.Linear(4, 4, False), file({"weight": codes(4, 4, dtype=torch.int8)}))


def test_prefix_and_ignore_settle_what_the_file_leaves_open(file):
    path = file({"a.weight": torch.ones(4, 4), "b.weight": torch.zeros(4, 4), "b.extra": ONE})
    layer = nn.Linear(4, 4, False)
    with pytest.raises(CheckpointError, match=r"more than once.*'a\.', 'b\.'"):
        qinductor.load_(layer, path)
    assert not qinductor.load_(layer, path, prefix="b", ignore="extra").weight.any()


@pytest.mark.parametrize("indexed", [False, True])
def test_a_layer_may_lie_across_shards(file, tmp_path, indexed):
    tensors = vectors.tensors("ckpt_mixed")
    shard_of = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        file({name: tensors[name] for name in tensors if shard_of[name] == shard}, shard)
    if indexed:
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
        file(tensors, "unlisted.safetensors")
    whole = qinductor.load_(vectors.stack_for("ckpt_mixed"), vectors.path("ckpt_mixed"))
    assert snapshot(qinductor.load_(vectors.stack_for("ckpt_mixed"), tmp_path)) == snapshot(whole)
    (tmp_path / "part-1.safetensors").unlink()
    with pytest.raises(CheckpointError, match="missing: part-1" if indexed else "lacks"):
        qinductor.load_(vectors.stack_for("ckpt_mixed"), tmp_path)


def test_a_float_file_is_quantized_as_it_loads_and_a_second_file_replaces_the_first(file):
    model = Stack([32, 48, 16])
    path, floats = file(model.state_dict()), snapshot(model)
    with torch.device("meta"), torch.inference_mode():
        empty = Stack([32, 48, 16])
    loaded = qinductor.load_(empty, path, scheme="nvfp4", min_features=32)
    assert snapshot(loaded) == snapshot(qinductor.quantize_(model, scheme="nvfp4", min_features=32)) != floats
    assert [entry[0] for entry in snapshot(qinductor.load_(loaded, path)).values()] == [
        entry[0] for entry in floats.values()
    ]
    assert torch.equal(loaded.layers[0].weight, load_file(path)["layers.0.weight"])


@pytest.mark.parametrize("dtype", [torch.float32, FP8])
def test_tied_weights_stay_tied(file, dtype):
    with torch.device("meta"):
        model = nn.Sequential(nn.Embedding(8, 16), nn.Linear(16, 8, False))
    model[1].weight = model[0].weight
    table = torch.randn(8, 16).to(dtype)
    qinductor.load_(model, file({"0.weight": table}))
    torch.testing.assert_close(model(torch.arange(8)), table.float() @ table.float().t())
    model[0].weight.zero_()
    assert not model[1].weight.any()


def test_a_full_disk_leaves_the_earlier_file(tmp_path, monkeypatch):
    model, path = qinductor.quantize_(Stack([32, 32, 32]), min_features=0), tmp_path / "model.safetensors"
    qinductor.save(torch.compile(model), path)
    before = path.read_bytes()
    assert "layers.1.comfy_quant" in load_file(path)

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(container.os, "fsync", full)
    with pytest.raises(OSError, match="No space left"):
        qinductor.save(Stack([8, 8]), path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


def test_reading_is_lazy_and_notices_a_file_that_was_replaced(file):
    path = file(vectors.tensors("ckpt_mixed"))
    checkpoint = qinductor.read_checkpoint(path)
    assert {name.split(".")[-1] for name in checkpoint} == {"weight", "bias"}
    assert checkpoint["layers.9.weight"].dtype == torch.bfloat16
    file({"other": ONE})
    with pytest.raises(CheckpointError, match="has changed since it was opened"):
        checkpoint["layers.0.weight"]
