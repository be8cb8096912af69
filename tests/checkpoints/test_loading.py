"""What ``quantize_`` and ``load_`` make of a model: its types, its ties, and the rows of the report."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import qinductor
from qinductor import CheckpointError, QinductorError, QinductorWarning, cli


def wan():
    from diffusers import WanTransformer3DModel

    sizes = {
        "attention_head_dim": 12,
        "num_attention_heads": 2,
        "text_dim": 16,
        "freq_dim": 16,
        "ffn_dim": 32,
    }
    return WanTransformer3DModel(in_channels=4, out_channels=4, num_layers=1, rope_max_seq_len=8, **sizes)


def t5():
    from transformers import T5Config, T5EncoderModel

    return T5EncoderModel(T5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2))


def m2m():
    """Its table of positions is in no file, and has the type that the model was built in."""
    from transformers import M2M100Config, M2M100Model

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    return M2M100Model(M2M100Config(vocab_size=32, d_model=16, max_position_embeddings=8, **both))


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=32, n_positions=8)).eval()


def empty(build):
    with torch.device("meta"):
        return build()


def pair():
    return nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))


def tied(first=lambda: nn.Linear(16, 16)):
    model = nn.Sequential(first(), nn.Linear(16, 16))
    model[1].weight = model[0].weight
    return model


def quantized(model, **options):
    return qinductor.quantize_(model, **{"scheme": "int8_tensorwise", "min_features": 0, **options})


def held(model):
    return {name for name, module in model.named_modules() if hasattr(module, "stored_weight")}


def assert_same(model, expected):
    ours, theirs = ({**x.state_dict(), **dict(x.named_buffers())} for x in (model, expected))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    for name in held(expected):
        assert model.get_submodule(name).weight.dtype == expected.get_submodule(name).weight.dtype


def rows():
    return {layer.name: layer for layer in qinductor.report().stored}


def pretrained(build, folder, dtype):
    (model := build()).save_pretrained(folder)
    return type(model).from_pretrained(folder, **{"torch_dtype" if build is wan else "dtype": dtype})


@pytest.mark.parametrize("build", [wan, t5, m2m])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_load_gives_the_types_of_from_pretrained(tmp_path, build, dtype):
    (model := build().bfloat16()).save_pretrained(tmp_path)
    options = {"torch_dtype" if build is wan else "dtype": dtype} if dtype else {}
    expected = type(model).from_pretrained(tmp_path, **options)
    assert_same(qinductor.load_(empty(build), tmp_path, dtype=dtype), expected)


@pytest.mark.parametrize(
    ("build", "dtype", "kept"), [(wan, torch.bfloat16, "time_embedder"), (t5, torch.float16, "wo")]
)
def test_what_a_model_keeps_in_float32_is_not_quantized_and_a_round_trip_is_exact(
    tmp_path, build, dtype, kept
):
    model, path = pretrained(build, tmp_path / "float", dtype), tmp_path / "m.sft"
    as_loaded = qinductor.load_(empty(build), tmp_path / "float", dtype=dtype, scheme="int8", min_features=0)
    assert held(quantized(model)) == held(as_loaded) != set()
    assert not [name for name in held(model) if kept in name]
    assert {row.reason for name, row in rows().items() if kept in name} == {
        "the model keeps it in float32 (_keep_in_fp32_modules)"
    }
    is_wan = "Wan" in type(model).__name__
    with pytest.warns(match="ComfyUI has others") if is_wan else contextlib.nullcontext():
        qinductor.save(model, path)
    for options in ({}, {"dtype": dtype}):
        assert_same(qinductor.load_(empty(build), path, **options), model)


def test_buffers_are_computed_for_a_model_that_was_built_with_positional_arguments(tmp_path):
    from diffusers import WanTransformer3DModel

    def build():
        return WanTransformer3DModel((1, 2, 2), 2, 12, 4, 4, 16, 16, 32, 1, rope_max_seq_len=8)

    qinductor.save(model := build(), tmp_path / "m.sft")
    assert_same(qinductor.load_(empty(build), tmp_path), model)


def test_a_model_that_was_cast_whole_gets_its_float32_modules_back(tmp_path):
    expected = pretrained(t5, tmp_path, torch.float16)
    assert_same(qinductor.load_(t5().half(), tmp_path), expected)


@pytest.mark.parametrize(("build", "kept"), [(wan, "time_embedder"), (t5, ".wo.")])
@pytest.mark.parametrize("told_by", ["config", "notes", "types"])
def test_convert_leaves_what_a_model_keeps_in_float32(tmp_path, build, kept, told_by):
    model, source = pretrained(build, tmp_path / "float", torch.float16), tmp_path / "m.sft"
    if told_by == "config":
        source = tmp_path / "float"
    elif told_by == "notes":
        qinductor.save(model.float(), source)
    else:
        save_file({name: x.clone() for name, x in model.state_dict().items()}, source)
    assert not cli.main(
        ["convert", str(source), str(tmp_path / "out.sft"), "--scheme=int8", "--min-features=0"]
    )
    assert {x.dtype for name, x in load_file(tmp_path / "out.sft").items() if kept in name} == {torch.float32}


def test_names_that_the_libraries_pass_over_or_supply(tmp_path):
    model, path = gpt2(), tmp_path / "m.sft"
    save_file(model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}, path)
    assert_same(qinductor.load_(empty(gpt2), path), model)

    model = wan()
    save_file(model.state_dict() | {"blocks.0.attn2.norm_added_q.weight": torch.ones(2)}, path)
    assert_same(qinductor.load_(wan(), path), model)

    model = pair()
    model._keys_to_ignore_on_load_missing, bias = [r"1\.bias"], model[1].bias.clone()
    save_file({name: x for name, x in pair().state_dict().items() if name != "1.bias"}, path)
    assert torch.equal(qinductor.load_(model, path)[1].bias, bias)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("by_memory", [False, True])
def test_tied_layers_stay_tied_through_quantize_save_and_load(tmp_path, device, by_memory):
    def build():
        model = tied()
        model[1].weight = nn.Parameter(model[0].weight.data) if by_memory else model[0].weight
        return model

    qinductor.save(build(), tmp_path / "float.sft")
    qinductor.save(first := quantized(build()), tmp_path / "int8.sft")
    with torch.device(device):
        second, third = build(), build()
    qinductor.load_(second, tmp_path / "int8.sft")
    qinductor.load_(third, tmp_path / "float.sft", scheme="int8", min_features=0, stochastic_rounding=1)
    for model in (first, second, third):
        assert held(model) == {"0", "1"}
        model[0].weight.zero_()
        assert not model[1].weight.any()


def test_a_weight_that_shares_memory_with_a_float_one_stays_in_float(tmp_path):
    def build():
        model = tied(lambda: nn.Embedding(16, 16)).extend(pair()).extend(pair())
        model[3].weight = nn.Parameter(model[2].weight.t())
        return model

    source = build()
    qinductor.save(source, tmp_path / "float.sft")
    cli.main(
        [
            "convert",
            str(tmp_path / "float.sft"),
            str(tmp_path / "int8.sft"),
            "--scheme=int8",
            "--min-features=0",
            "--skip=0",
        ]
    )
    for model in (quantized(source), qinductor.load_(build(), tmp_path / "int8.sft")):
        assert held(model) == {"4", "5"}
        assert model[1].weight is model[0].weight
        assert torch.equal(model[1].weight, source[0].weight)
        assert model[3].weight.data_ptr() == model[2].weight.data_ptr()
        assert "tied to 0" in rows()["1"].reason
        assert "overlaps" in rows()["3"].reason


def test_different_values_for_tied_names_are_both_kept(tmp_path):
    apart, model = pair(), tied()
    qinductor.save(apart, path := tmp_path / "m.sft")
    with pytest.raises(QinductorError, match=r"different values for 0\.weight and 1\.weight"):
        qinductor.load_(model, path, strict=True)
    assert model[1].weight is model[0].weight
    with pytest.warns(QinductorWarning, match="no longer tied"):
        assert_same(qinductor.load_(model, path), apart)
    with pytest.raises(CheckpointError, match="are one layer of the model"):
        qinductor.load_(nn.Sequential(model[0], model[0]), path)


def mixed():
    model = nn.ModuleDict({"block": nn.TransformerEncoderLayer(16, 2, 64), "conv": nn.Conv2d(4, 8, 3)})
    model.experts = nn.Parameter(torch.randn(32, 8, 16))
    return model


@pytest.mark.parametrize("call", ["quantize_", "load_"])
def test_every_matrix_has_a_row_and_most_bytes_in_float_are_a_warning(tmp_path, call):
    save_file(mixed().state_dict(), path := tmp_path / "m.sft")

    def run(model, **options):
        options = {"scheme": "int8", "min_features": 0, **options}
        return qinductor.load_(model, path, **options) if call == "load_" else quantized(model, **options)

    with pytest.raises(QinductorError, match="bytes stay in float, such as experts"):
        run(model := mixed(), strict=True)
    assert not held(model)
    with pytest.warns(QinductorWarning, match="bytes stay in float"):
        run(model)
    assert {name: (x.call, x.kind, x.scheme, bool(x.reason), x.nbytes) for name, x in rows().items()} == {
        "experts": (call, "bank of 32", None, True, 32 * 8 * 16 * 4),
        "block.self_attn.in_proj_weight": (call, "matrix", None, True, 48 * 16 * 4),
        "block.self_attn.out_proj": (call, "linear", "int8", False, 16 * 16 * 4),
        "block.linear1": (call, "linear", "int8", False, 64 * 16 * 4),
        "block.linear2": (call, "linear", "int8", False, 64 * 16 * 4),
        "conv": (call, "conv 3x3", None, True, 8 * 4 * 9 * 4),
    }
    assert len(held(run(mixed(), skip="experts", strict=True))) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int8", "skip": "2"}, "'2' in skip matches no layer"),
        ({"scheme": "int8", "skip": "0.weight"}, "'0.weight' in skip matches no layer"),
        ({"scheme": "int8", "conv": True}, "`conv` has no effect"),
        ({"scheme": "nvfp4", "rotate": True}, "`rotate` has no effect"),
        ({"scheme": "asym_w4a8_int8", "rotate": False}, "`rotate` has no effect"),
        ({"skip": "0"}, "`skip` has no effect"),
        ({"stochastic_rounding": 1}, "`stochastic_rounding` has no effect"),
        ({"activations": "float"}, "`activations` has no effect"),
        ({"ignore": "vae"}, "'vae' in ignore matches no tensor"),
        ({"recalculate_input_scales": True}, "`recalculate_input_scales` has no effect"),
    ],
    ids=str,
)
def test_an_option_without_effect_warns_or_raises_before_any_change(tmp_path, options, message):
    qinductor.save(pair(), path := tmp_path / "m.sft")
    calls = [lambda model, **more: qinductor.load_(model, path, **options, **more)]
    if "scheme" in options:
        options = {**options, "min_features": 0}
        calls.append(lambda model, **more: qinductor.quantize_(model, **options, **more))
    for call in calls:
        before = copy.deepcopy(model := pair())
        with pytest.raises(QinductorError, match=message):
            call(model, strict=True)
        assert_same(model, before)
        with pytest.warns(QinductorWarning, match=message):
            call(model)


def test_convert_tells_of_a_skip_without_effect_and_of_a_bank(tmp_path, capsys):
    save_file(mixed().state_dict(), source := tmp_path / "m.sft")
    command = [
        "convert",
        str(source),
        str(tmp_path / "out.sft"),
        "--scheme=int8",
        "--min-features=0",
        "--skip=x",
    ]
    assert cli.main([*command, "--strict"]) == 1
    assert list(tmp_path.iterdir()) == [source]
    assert cli.main(command) == 0
    printed = capsys.readouterr()
    assert printed.err.count("'x' in skip matches no layer") == 2
    assert "2 left as they were: not named `weight`" in printed.out


def test_a_skipped_layer_is_marked_until_it_is_quantized():
    model = quantized(pair(), skip="1")
    assert "'1' in skip" in model[1].kept_in_float
    assert not hasattr(model[0], "kept_in_float")
    assert not hasattr(quantized(model)[1], "kept_in_float")


def test_comfyuis_choice_of_attention_is_no_weight(tmp_path):
    layer = nn.Linear(8, 8)
    settings = {"attn.comfy_attention.config": torch.tensor([*b'{"attention": "sdpa"}'], dtype=torch.uint8)}
    save_file(layer.state_dict() | settings, tmp_path / "m.sft")
    assert_same(qinductor.load_(nn.Linear(8, 8), tmp_path), layer)


def test_a_file_that_windows_will_not_replace_costs_neither_the_old_nor_the_new(tmp_path, monkeypatch):
    old, new, path = nn.Linear(8, 8), nn.Linear(8, 8), tmp_path / "m.sft"
    qinductor.save(old, path)
    monkeypatch.setattr("os.replace", mock.Mock(side_effect=PermissionError))
    with pytest.raises(qinductor.CheckpointError, match="in use or read-only") as caught:
        qinductor.save(new, path)
    for file, model in ((path, old), (str(caught.value).split()[-1], new)):
        assert_same(qinductor.load_(nn.Linear(8, 8), file), model)
