"""SDNQ's files: the bytes of both vintages, and folders that the real package writes."""

import json

import pytest
import torch
import vectors
from helpers import Rewriter, sqnr
from safetensors.torch import save_file
from torch import nn

import qinductor
from qinductor import CheckpointError


def folder_for(file, case, tmp_path, **changes):
    stored, reference = vectors.case(file, case)
    settings = vectors.metadata(file, "cases")[case]
    save_file(stored, tmp_path / "model.safetensors")
    if "2025" not in file:
        config = {"quant_method": "sdnq", **settings["config"], **changes}
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    with torch.device("meta"):
        return getattr(nn, settings["module"])(*settings["args"], **settings["kwargs"]).bfloat16(), reference


@pytest.mark.parametrize(
    ("file", "case"), vectors.cases("sdnq_linear", "sdnq_conv", "sdnq_2025_linear", "sdnq_2025_conv")
)
def test_every_case_decodes_to_upstreams_values_and_runs(file, case, tmp_path):
    layer, reference = folder_for(file, case, tmp_path)
    qinductor.load_(layer, tmp_path)
    assert (layer.stored_weight.dequantize(torch.bfloat16) == reference["dequant"]).float().mean() > 0.999
    if file == "sdnq_linear":
        assert torch.equal(
            qinductor.read_checkpoint(tmp_path)["weight"].dequantize(), layer.stored_weight.dequantize()
        )
    # In matmul mode upstream quantizes the input as well.
    assert sqnr(layer(reference["x"]), reference["y"]) > (28 if "_mm" in case else 42)

    with pytest.warns(qinductor.QinductorWarning, match="ComfyUI will not load"):
        qinductor.save(layer, tmp_path / "again.sft")
    assert torch.equal(
        qinductor.read_checkpoint(tmp_path / "again.sft")["weight"].dequantize(),
        layer.stored_weight.dequantize(),
    )


@pytest.mark.parametrize(
    "case", ["uint3", "int6_mm", "int8_svd_mm", "uint4_svd", "int4_hadamard", "e5m2", "uint8"]
)
@pytest.mark.parametrize("rows", [4, 40])
def test_linear_layers_reach_the_gemm(case, rows, tmp_path):
    layer, _ = folder_for("sdnq_linear", case, tmp_path)
    model = nn.Sequential(qinductor.load_(layer, tmp_path, dtype=torch.float32))
    x, run = torch.randn(rows, layer.in_features), Rewriter(model)
    assert sqnr(run(x), model(x)) > (29 if rows > 16 else 100)
    assert run.layers["0"].startswith("sdnq_")
    assert "scaled_mm" in dict(run.ops)


def test_a_whole_checkpoint_gives_upstreams_output():
    model = qinductor.load_(vectors.stack_for("ckpt_sdnq", torch.bfloat16), vectors.path("ckpt_sdnq"))
    reference = vectors.tensors("ckpt_sdnq.ref")
    assert sqnr(model(reference["x_short"]), reference["y_short"]) > 45
    run = Rewriter(model)
    assert sqnr(run(reference["x"]), reference["y"]) > 25
    assert list(run.layers.values())[:5] == [
        f"sdnq_{name}" for name in ("int8", "uint4", "int6", "e4m3", "int3")
    ]
    for index, layer in enumerate(model.layers[:5]):
        assert torch.equal(layer.weight, reference[f"layers.{index}.dequant"])


@pytest.mark.parametrize(
    "options",
    [
        {"weights_dtype": "uint4", "use_svd": True, "svd_rank": 8},
        {"weights_dtype": "int8", "use_quantized_matmul": True, "use_hadamard": True},
        {"weights_dtype": "uint3", "modules_dtype_dict": {"minimum_6bit": ["layers.1.weight"]}},
        {
            "weights_dtype": "int5",
            "modules_quant_config": {"layers.[1-9].*": {"use_hadamard": True, "group_size": 32}},
        },
    ],
    ids=str,
)
def test_what_the_real_package_writes(options, tmp_path):
    sdnq = pytest.importorskip("sdnq")
    theirs = sdnq.sdnq_post_load_quant(vectors.Stack([128, 384, 256]), add_skip_keys=False, **options)
    save_file(
        {name: tensor.contiguous() for name, tensor in theirs.state_dict().items()},
        tmp_path / "model.safetensors",
    )
    theirs.quantization_config.to_json_file(tmp_path / "quantization_config.json")
    ours, x = qinductor.load_(vectors.Stack([128, 384, 256]), tmp_path), torch.randn(4, 128)
    assert all(layer.stored_weight.layout.name.startswith("sdnq") for layer in ours.layers)
    with torch.compiler.set_stance("force_eager"):
        assert sqnr(ours(x), theirs(x)) > 90


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("int4", {"weights_dtype": "float4_e2m1fn"}, "weights_dtype 'float4_e2m1fn' is not supported"),
        ("int4", {"modules_dtype_dict": {"int12": ["weight"]}}, "'int12' is not supported"),
        ("int4", {"use_codebook": True}, "use_codebook is not supported"),
        ("int8", {"quantized_matmul_dtype": "float16"}, "quantized_matmul_dtype 'float16'"),
        ("int4", {"weights_dtype": "int2"}, "is not int2"),
        ("int4", {"quant_method": "other"}, "no quantization_config.json"),
    ],
)
def test_what_has_no_specification_is_refused_by_name(case, changes, message, tmp_path):
    layer, _ = folder_for("sdnq_linear", case, tmp_path, **changes)
    with pytest.raises(CheckpointError, match=f"cannot read weight: .*{message}"):
        qinductor.load_(layer, tmp_path)


def test_an_old_file_without_its_model_is_not_guessed_at():
    checkpoint = qinductor.read_checkpoint(vectors.path("sdnq_2025_linear"))
    assert checkpoint["int5.weight"].shape == (10, 136)
    with pytest.raises(CheckpointError, match="whether it is int2 or int4"):
        checkpoint["int4.weight"]


@pytest.mark.parametrize(("file", "case"), vectors.cases("sdnq_conv", "sdnq_2025_conv"))
def test_convolutions_reach_their_kernel(file, case, tmp_path):
    layer, reference = folder_for(file, case, tmp_path)
    run = Rewriter(nn.Sequential(qinductor.load_(layer, tmp_path)))
    assert sqnr(run(reference["x"]), layer(reference["x"])) > (25 if "fp8" in case or "e4m3" in case else 32)
    assert run.layers["0"].startswith("sdnq_")
    assert ("scaled_conv" in dict(run.ops)) != layer.transposed
