"""Files with their makers' names, which ComfyUI uses too, in diffusers' classes."""

import re

import pytest
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from safetensors.torch import load_file, save_file

import qinductor
from benchmarks import denoisers
from qinductor import CheckpointError, cli
from qinductor.checkpoints import pieces

# From diffusers' names to the maker's. Tensors that get one name are joined, in the model's order.
_FLUX2 = {
    r"^x_embedder": "img_in",
    r"(modulation\w*)\.linear": r"\1.lin",
    r"^transformer_blocks\.0\.attn\.to_[qkv]\.": "double_blocks.0.img_attn.qkv.",
    r"^transformer_blocks\.0\.attn\.add_[qkv]_proj": "double_blocks.0.txt_attn.qkv",
    r"^single_transformer_blocks\.0\.attn\.to_qkv_mlp_proj": "single_blocks.0.linear1",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
}
RENAMES = {
    "FLUX.2 klein": _FLUX2,
    "Qwen-Image": {},
    "Qwen-Image 2.1": {r"img_mlp\.(gate_layer|proj)": "img_mlp.gate_up"},
    "Z-Image": {r"attention\.to_[qkv]\.": "attention.qkv.", r"to_out\.0": "out", r"^all_(\w+)\.2-1": r"\1"},
    "Krea 2": {r"attn\.to_([qkv])\.": r"attn.w\1.", r"^transformer_blocks": "blocks", r"^img_in": "first"},
    "LTX-2": {r"^proj_in": "patchify_proj", r"^time_embed": "adaln_single", r"norm_([qk])": r"\1_norm"},
    "Wan 14B": {r"attn1\.to_([qkv])": r"self_attn.\1", r"ffn\.net\.2": "ffn.2", r"\.norm2": ".norm3"},
    "MiniMax H3": {r"attn\.to_[qkv]\.": "attn.qkv_proj.", r"^transformer_blocks": "blocks"},
}


def makers_file(name, folder, prefix):
    """Returns its path, in INT8, and what diffusers' own converter makes of that file's values."""
    model, _ = denoisers.build(name, "cpu", tiny=True, dtype=torch.float32)
    joined = {}
    for key, tensor in model.state_dict().items():
        for pattern, new in RENAMES[name].items():
            key = re.sub(pattern, new, key)
        is_flat = name == "Krea 2" and re.match(r"blocks.*shift_table", key)
        joined.setdefault(prefix + key, []).append(torch.randn_like(tensor.flatten() if is_flat else tensor))
    save_file({key: torch.cat(own) for key, own in joined.items()}, source := folder / "float.safetensors")
    target = folder / "int8.safetensors"
    assert not cli.main(["convert", str(source), str(target), "--scheme", "int8", "--min-features", "0"])
    values = {
        key.removeprefix(prefix): x if torch.is_tensor(x) else x.dequantize()
        for key, x in qinductor.read_checkpoint(target).items()
    }
    convert = SINGLE_FILE_LOADABLE_CLASSES[type(model).__name__]["checkpoint_mapping_fn"]
    return model, target, convert(checkpoint=values, config=model.config)


def assert_holds(model, expected):
    assert "layout=int8_tensorwise" in repr(model)
    for key, value in expected.items():
        layer, _, attribute = key.rpartition(".")
        torch.testing.assert_close(getattr(model.get_submodule(layer), attribute).clone(), value)


@pytest.mark.parametrize("name", RENAMES)
def test_a_quantized_file_loads_as_diffusers_would_convert_it(name, tmp_path):
    model, file, expected = makers_file(name, tmp_path, "model.diffusion_model.")
    assert_holds(qinductor.load_(model, file), expected)


def test_from_single_file_takes_float_and_quantized_files(tmp_path):
    model, file, expected = makers_file("Z-Image", tmp_path, "")
    model.save_config(tmp_path)
    for path, options in (
        (file, {}),
        (file.with_stem("float"), {"scheme": "int8_tensorwise", "min_features": 0}),
    ):
        config = qinductor.QinductorConfig(**options)
        loaded = type(model).from_single_file(str(path), config=str(tmp_path), quantization_config=config)
        assert_holds(
            loaded, {key: x for key, x in expected.items() if "embed" not in key and "final" not in key}
        )
    save_file(load_file(path) | {"ema.decay[0]": torch.ones(1)}, more := tmp_path / "more.safetensors")
    with pytest.warns(qinductor.QinductorWarning, match="no place for ema.decay"):
        type(model).from_single_file(str(more), config=str(tmp_path), quantization_config=config)
    loaded.save_pretrained(tmp_path / "saved")
    assert "layout=int8" in repr(type(model).from_pretrained(tmp_path / "saved"))


def test_another_models_file_is_refused(tmp_path):
    _, file, _ = makers_file("Z-Image", tmp_path, "")
    with pytest.raises(CheckpointError, match="does not fit the model"):
        qinductor.load_(denoisers.build("Wan 14B", "cpu", tiny=True)[0], file)


def test_only_a_choice_of_rows_is_taken_from_a_converter():
    def convert(tensors):
        w = tensors["a.weight"]
        changed = {"transposed": w.t(), "flipped": w.flip(1), "shifted": w + 1, "doubled": 2 * w}
        return changed | {"swapped": torch.cat(w.chunk(2)[::-1])}

    traced = pieces.trace(convert, {"a.weight": (2, 8)})
    assert [piece.span for piece in traced.pop("swapped")] == [slice(1, 2), slice(0, 1)]
    assert not any(traced.values())
