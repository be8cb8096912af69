"""Paths, folders and bytes as people have them: nothing is harmed, and nothing is read wrongly."""

import json
import os
import sys
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from vectors import marker

import qinductor
from qinductor import CheckpointError, cli
from qinductor.checkpoints import container
from qinductor.modules import holder

pytestmark = pytest.mark.filterwarnings("ignore:.*ComfyUI will not load")
FP8 = torch.float8_e4m3fn


def pair(device="cpu", **own):
    model = nn.Sequential(nn.Linear(64, 64, device=device), nn.Linear(64, 64, device=device))
    for name, shape in own.items():
        model[0].register_parameter(name, nn.Parameter(torch.randn(shape, device=device)))
    return model


def quantized(model, scheme="int8_tensorwise"):
    return qinductor.quantize_(model, scheme=scheme, min_features=0)


def state(model):
    return {k: (v.dtype, v.flatten().view(torch.uint8).tolist()) for k, v in model.state_dict().items()}


def convert(source, target):
    return cli.main(["convert", str(source), str(target), "--scheme", "int8", "--min-features", "0"])


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def write_shards(folder, model, *, indexed=True):
    folder.mkdir(exist_ok=True)
    places = {name: f"model-0000{int(name[0]) + 1}-of-00002.safetensors" for name in model.state_dict()}
    for shard in set(places.values()):
        save_file(
            {name: x for name, x in model.state_dict().items() if places[name] == shard}, folder / shard
        )
    if indexed:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    save_file(pair().state_dict(), tmp_path / "m.safetensors")
    write_shards(tmp_path / "indexed", pair())
    write_shards(tmp_path / "bare", pair(), indexed=False)
    (tmp_path / "indexed" / "config.json").write_text("{}")
    (tmp_path / "soft.sft").symlink_to("m.safetensors")
    (tmp_path / "hard.sft").hardlink_to("m.safetensors")
    (tmp_path / "linked").symlink_to("indexed")
    return tmp_path


@pytest.mark.parametrize(
    ("source", "target"),
    [
        *(
            ("m.safetensors", x)
            for x in ("~/m.safetensors", "bare/../m.safetensors", "soft.sft", "~/hard.sft")
        ),
        ("~/soft.sft", "~/m.safetensors"),
        ("indexed", "~/linked/model-00002-of-00002.safetensors"),
        ("indexed", "~/indexed/model.safetensors.index.json"),
        ("indexed", "~/indexed/config.json"),
        ("indexed", "linked/quantization_config.json"),
        ("indexed", "linked/model.safetensors"),
        ("bare", "bare/small.safetensors"),
        ("bare/model-00001-of-00002.safetensors", "bare/model-00002-of-00002.safetensors"),
        ("m.safetensors", "new/"),
    ],
)
def test_no_spelling_of_the_output_harms_the_input(home, capsys, source, target):
    before = contents(home)
    assert convert(source, target) == 1
    assert os.path.basename(target.rstrip("/")) in capsys.readouterr().err
    assert contents(home) == before


@pytest.mark.parametrize("target", ["~/small.sft", "~indexed.sft", "indexed/small.sft", "模" * 83 + ".sft"])
def test_any_other_output_is_written(home, target):
    assert convert("~/indexed", target) == 0
    assert qinductor.read_checkpoint(target)["1.weight"].layout.name == "int8_tensorwise"
    assert qinductor.read_checkpoint("indexed")["1.weight"].dtype == torch.float32


@pytest.mark.parametrize("name", ["config.json", "model-00001-of-00002.safetensors", "pipe"])
def test_save_replaces_no_part_of_a_folder_and_nothing_but_a_file(home, name):
    os.mkfifo(home / "indexed" / "pipe")
    before = contents(home)
    with pytest.raises(CheckpointError, match=f"cannot write .*{name}"):
        qinductor.save(pair(), f"~/linked/{name}")
    assert contents(home) == before


def test_save_may_replace_the_file_that_the_model_maps(home):
    model, before = pair("meta"), (home / "hard.sft").read_bytes()
    model.load_state_dict(load_file("m.safetensors"), assign=True)
    expected = state(model)
    qinductor.save(model, "~/m.safetensors")
    assert state(model) == state(qinductor.load_(pair(), "m.safetensors")) == expected
    assert (home / "hard.sft").read_bytes() == before


OWN = {
    **dict.fromkeys(("scale", "lora_scale", "weight_gain", "zero_point", "scale_weight"), (64, 1)),
    **dict.fromkeys(("input_scale", "weight_scale", "weight_scale_2", "scaled_fp8", "comfy_quant"), ()),
    "pre_quant_scale": (64,),
}


@pytest.mark.parametrize("scheme", ["none", "int8_tensorwise", "float8_e4m3fn", "nvfp4", "mxfp4"])
def test_a_layers_own_tensors_may_be_named_like_scales(tmp_path, scheme):
    model, path = pair(**OWN), tmp_path / "m.sft"
    qinductor.save(model if scheme == "none" else quantized(model, scheme), path)
    assert state(qinductor.load_(pair("meta", **OWN), path)) == state(model)
    checkpoint = qinductor.read_checkpoint(path)
    assert all(torch.equal(checkpoint[f"0.{name}"], getattr(model[0], name)) for name in OWN)
    assert convert(path, tmp_path / "again.sft") == (
        scheme == "int8_tensorwise"
    )  # which has nothing to convert
    if scheme != "int8_tensorwise":
        again = qinductor.load_(pair("meta", **OWN), tmp_path / "again.sft")
        assert all(torch.equal(getattr(again[0], name), getattr(model[0], name)) for name in OWN)


@pytest.mark.parametrize("scheme", ["int8_tensorwise", "float8_e4m3fn", "mxfp4"])
@pytest.mark.parametrize("name", ["scale", "lora_scale", "weight_gain", "input_scale"])
def test_such_tensors_are_found_in_a_file_without_notes(tmp_path, scheme, name):
    model, path = pair(**{name: (64,)}), tmp_path / "m.sft"
    save_file(model.state_dict(), path)
    assert state(qinductor.load_(pair("meta", **{name: (64,)}), path)) == state(model)
    qinductor.save(quantized(model, scheme), path)
    for tensors in ({key: x.clone() for key, x in load_file(path).items()}, model.state_dict()):
        save_file(tensors, path)
        assert state(qinductor.load_(pair("meta", **{name: (64,)}), path)) == state(model)
        assert torch.equal(qinductor.read_checkpoint(path)[f"0.{name}"], getattr(model[0], name))
    with pytest.raises(CheckpointError, match=f"no place for 0.{name}"):
        qinductor.load_(pair(), path)


def test_codes_that_the_model_decodes_itself_come_back_as_they_were(tmp_path):
    def build():
        layer = nn.Module()
        layer.register_buffer("weight", torch.randint(-9, 9, (8, 8), dtype=torch.int8))
        layer.register_buffer("weight_scale", torch.rand(8, 1))
        return layer

    model = build()
    for write in (qinductor.save, lambda model, path: save_file(model.state_dict(), path)):
        write(model, tmp_path / "m.sft")
        assert state(qinductor.load_(build(), tmp_path / "m.sft")) == state(model)


def test_a_layer_whose_own_tensor_has_a_parts_name_stays_in_float(tmp_path):
    model = quantized(pair(weight_scales=(3,)))
    assert "weight_scales of its own" in qinductor.report().layers[0].reason
    qinductor.save(model, tmp_path / "m.sft")
    assert state(qinductor.load_(pair("meta", weight_scales=(3,)), tmp_path / "m.sft")) == state(model)


FOLDERS = {
    r"several checkpoints.*index\.json, model\.safetensors": ("indexed", "model.safetensors", None),
    r"several checkpoints.*model\.fp16\.safetensors": ("indexed", "model.fp16.safetensors", None),
    r"several checkpoints.*00001-of-00003": ("bare", "model-00001-of-00003.safetensors", None),
    "no index, and shard 2 of 2 is missing": ("bare", None, "model-00002-of-00002.safetensors"),
    "no index, and shard 1 of 2 is missing": ("bare", None, "model-00001-of-00002.safetensors"),
    r"does not belong to its shards.*1\.weight": ("indexed", "model-00002-of-00002.safetensors", None),
}


@pytest.mark.parametrize("message", FOLDERS)
def test_a_folder_in_doubt_is_refused(home, message):
    folder, added, removed = FOLDERS[message]
    if added:
        save_file({"other": torch.ones(1)}, home / folder / added)
    if removed:
        (home / folder / removed).unlink()
    with pytest.raises(CheckpointError, match=message):
        qinductor.load_(pair(), folder)
    assert cli.main(["inspect", folder]) == convert(folder, "out.sft") == 1


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 100), os.remove])
def test_a_file_that_is_damaged_while_it_loads_is_an_error_that_tells_the_models_state(
    tmp_path, monkeypatch, device, damage
):
    saved, model, path, load = pair(), pair(device), tmp_path / "m.sft", container.Entry.load
    save_file(saved.state_dict(), path)
    before, reads = model[1].weight.clone(), []

    def load_until_damaged(entry, device="cpu"):
        reads.extend([entry] * (str(device) == "cpu"))
        if len(reads) == 3:
            damage(path)
        return load(entry, device)

    monkeypatch.setattr(container.Entry, "load", load_until_damaged)
    told = r"2 of 4 tensors were loaded \(0.weight, 0.bias\)" if device == "cpu" else "model is unchanged"
    with pytest.raises(CheckpointError, match=f"m.sft.*{told}"):
        qinductor.load_(model, path)
    if device == "cpu":
        assert torch.equal(model[0].weight, saved[0].weight)
        assert torch.equal(model[1].weight, before)
    else:
        assert all(parameter.is_meta for parameter in model.parameters())
    assert not qinductor.report().stored


@pytest.mark.parametrize(
    ("scheme", "name", "value"),
    [
        *(("int8", "weight_scale", value) for value in (torch.nan, torch.inf, -1.0)),
        ("float8_e4m3fn", "input_scale", -1.0),
        ("nvfp4", "weight_scale", torch.nan),
        ("nvfp4", "weight_scale", -1.0),
        ("nvfp4", "weight_scale_2", torch.inf),
        ("mxfp8", "weight_scale", 255),
        ("mxfp4", "weight_group_scales", 255),
        ("asym_w4a8_int8", "weight_codebook", torch.nan),
        ("fp8_block", "weight_scales", -torch.inf),
    ],
)
def test_a_bad_scale_is_refused_by_its_layers_name(tmp_path, capsys, scheme, name, value):
    qinductor.save(quantized(pair(), scheme), path := tmp_path / "m.sft")
    tensors = {"1.input_scale": torch.tensor(1.0)} if name == "input_scale" else {}
    tensors |= {key: x.clone() for key, x in load_file(path).items()}
    tensors[f"1.{name}"].view(-1)[0] = value
    save_file(tensors, path)
    model = pair()
    before = state(model)
    with pytest.raises(CheckpointError, match=r"cannot read 1\.weight: .* is (NaN|infinite|negative)"):
        qinductor.load_(model, path)
    assert state(model) == before
    assert cli.main(["inspect", str(path)]) == convert(path, tmp_path / "out.sft") == 1
    assert "1.weight" in capsys.readouterr().err


def test_zero_scales_signed_smoothing_and_any_padding_load(tmp_path):
    qinductor.save(quantized(pair(), "nvfp4"), path := tmp_path / "m.sft")
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    tensors["0.weight_scale"].view(torch.uint8).view(-1)[-1] = 255  # of row 127
    tensors["0.pre_quant_scale"] = torch.linspace(-1, 1, 64)
    tensors["1.weight_scale_2"].zero_()
    tensors["1.weight_scale"].view(torch.uint8).fill_(127)  # as ComfyUI encodes a weight of zeros
    save_file(tensors, path)
    model = qinductor.load_(pair(), path)
    assert torch.equal(model(torch.randn(1, 64))[0], model[1].bias)


def test_scales_that_could_not_be_read_are_not_written(tmp_path, capsys):
    model = pair()
    model[1].weight[0, 0] = torch.nan
    qinductor.save(model, path := tmp_path / "m.sft")
    assert convert(path, tmp_path / "out.sft") == 1
    assert "cannot write 1.weight" in capsys.readouterr().err
    with pytest.raises(CheckpointError, match=r"cannot write 1\.weight"):
        qinductor.save(quantized(model), path)
    assert list(tmp_path.iterdir()) == [path]
    assert qinductor.read_checkpoint(path)["1.weight"].dtype == torch.float32


@pytest.mark.parametrize(
    "change",
    [
        {"order": [0, 0]},
        {"shape": [64, 64.0]},
        {"activations": "static"},
        {"parts": ["codes", "scales", "group_scales", "up"]},
        {"layout": {"name": "mxfp4", "element": "e2m1", "group": 32, "rotation": 256}},
        {"layout": {"name": "mxfp4", "element": "uint1", "levels": ["a", "b"]}},
        {"version": None},
    ],
    ids=str,
)
def test_a_damaged_description_is_refused_by_its_layers_name(tmp_path, change):
    qinductor.save(quantized(pair(), "mxfp4"), path := tmp_path / "m.sft")
    tensors = {key: x.clone() for key, x in load_file(path).items()}
    tensors["1.comfy_quant"] = marker(**json.loads(bytes(tensors["1.comfy_quant"].tolist())) | change)
    save_file(tensors, path)
    with pytest.raises(CheckpointError, match=r"1\.weight: its description is damaged \((?!Assertion)"):
        qinductor.read_checkpoint(path)


@pytest.mark.parametrize("extra", ["weight_scale", "scaled_fp8"])
def test_opening_is_linear_in_the_number_of_layers(tmp_path, extra):
    """Counts how often a name is hashed or compared, and how many calls are made."""

    class Counted(str):
        def __hash__(self):
            return super().__hash__()

    def work(layers):
        one = {"weight": torch.ones(2, 2).to(FP8), "weight_scale": torch.ones(()), extra: torch.ones(1)}
        save_file({f"{i}.{k}": x.clone() for i in range(layers) for k, x in one.items()}, tmp_path / "m.sft")
        calls, read_header = [], container.read_header

        def with_counted_names(path):
            entries, metadata = read_header(path)
            return {Counted(name): entry for name, entry in entries.items()}, metadata

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(container, "read_header", with_counted_names)
            sys.setprofile(lambda *event: calls.append(None))
            try:
                assert len(qinductor.read_checkpoint(tmp_path / "m.sft")) == layers
            finally:
                sys.setprofile(None)
        return len(calls)

    work(1)
    few, some, many = map(work, (20, 120, 220))
    assert many - some < 1.05 * (some - few)


def test_names_as_other_systems_write_them_are_found(tmp_path):
    save_file((model := pair()).state_dict(), tmp_path / "M.SAFETENSORS")
    for name in ("._M.SAFETENSORS", "._m.safetensors", "._model.safetensors.index.json"):
        (tmp_path / name).write_bytes(b"\0\x05\x16\x07" + bytes(4092))
    (tmp_path / "older.safetensors").mkdir()
    assert state(qinductor.load_(pair(), tmp_path)) == state(model)
    with pytest.raises(CheckpointError, match="macOS"):
        qinductor.read_checkpoint(tmp_path / "._m.safetensors")


def test_every_type_of_the_safetensors_package_is_read_and_copied(tmp_path):
    types = [
        torch.float4_e2m1fn_x2,
        torch.float8_e5m2fnuz,
        torch.float8_e8m0fnu,
        torch.complex64,
        torch.uint64,
    ]
    tensors = {str(dtype): torch.arange(32, dtype=torch.uint8).view(2, 16).view(dtype) for dtype in types}
    save_file(tensors | pair().state_dict(), path := tmp_path / "m.sft")
    assert convert(path, tmp_path / "out.sft") == cli.main(["inspect", str(path)]) == 0
    for opened in (qinductor.read_checkpoint(path), load_file(tmp_path / "out.sft")):
        for name, tensor in tensors.items():
            assert opened[name].dtype == tensor.dtype
            assert torch.equal(opened[name].view(torch.uint8), tensor.view(torch.uint8))


def test_a_type_that_torch_lacks_is_listed_and_copied(tmp_path, capsys):
    header = {
        "a.weight": {"dtype": "F32", "shape": [4, 4], "data_offsets": [0, 64]},
        "b.weight": {"dtype": "F6_E2M3", "shape": [2, 4], "data_offsets": [64, 70]},
    }
    path = write_raw(tmp_path / "m.sft", header, bytes(64) + b"abcdef")
    assert cli.main(["inspect", str(path)]) == convert(path, tmp_path / "out.sft") == 0
    assert "F6_E2M3" in capsys.readouterr().out
    with safe_open(tmp_path / "out.sft", "pt") as file:
        assert file.get_slice("b.weight").get_shape() == [2, 4]
    with pytest.raises(CheckpointError, match=r"b\.weight: torch has no type for F6_E2M3"):
        qinductor.read_checkpoint(path)["b.weight"]


@pytest.mark.parametrize(("before", "length"), [(b"", 40 << 20), (b" \n", ord("<") + 256)])
def test_a_header_may_be_long_and_start_with_spaces(tmp_path, before, length):
    header = (before + b'{"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}').ljust(length)
    path = write_raw(tmp_path / "m.sft", header, b"\7")
    assert qinductor.read_checkpoint(path)["a"].item() == load_file(path)["a"].item() == 7


def test_the_state_dict_of_compiled_blocks_loads(tmp_path):
    model = pair()
    save_file(nn.Sequential(*map(torch.compile, model)).state_dict(), tmp_path / "m.sft")
    assert state(qinductor.load_(pair(), tmp_path)) == state(model)


def test_nvfp4_with_a_scale_for_each_row_is_saved_in_our_own_format(tmp_path):
    model = quantized(pair(), "nvfp4")
    stored = model[0].stored_weight
    parts = {**stored.parts, "scales": stored.parts["scales"] * torch.linspace(1, 2, 64)}
    holder.hold(
        model[0], replace(stored, layout=replace(stored.layout, per_tensor=False), parts=parts), torch.float32
    )
    qinductor.save(model, tmp_path / "m.sft")
    assert state(qinductor.load_(pair("meta"), tmp_path)) == state(model)
