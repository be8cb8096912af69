"""GGUF files, against the gguf package's own decoder."""

import json

import gguf
import numpy as np
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from helpers import DEVICE, Rewriter, assert_ran_on_kernels, compiled, sqnr
from torch import nn

import qinductor
from qinductor import CheckpointError, cli
from qinductor.layouts.gguf import TYPES

T = gguf.GGMLQuantizationType


def blocks(kind, n, k, seed=0):
    """Random bytes, with modest numbers in the fields of float16. Few types have a quantizer in Python."""
    random, (columns, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[T[kind]]
    data = random.integers(256, size=(n, k // columns, size), dtype=np.uint8)
    block = TYPES[kind].block if kind in TYPES else None
    for start in (numbers.step for numbers in (block.scales, block.offsets) if numbers) if block else ():
        data[..., start : start + 2] = random.normal(0, 1e-3, (*data.shape[:2], 1)).astype("f2").view("u1")
    return data.reshape(n, -1)


def decoded(data, kind):
    return torch.from_numpy(gguf.dequantize(data, T[kind]))


def write(path, tensors, shapes=None):
    writer = gguf.GGUFWriter(path, "flux")
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind and T[kind])
    for name, shape in (shapes or {}).items():
        writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def layer_file(path, kind, n=24, k=512):
    data = blocks(kind, n, k)
    write(path, {"0.weight": (data, kind), "0.bias": (np.zeros(n, "f2"), None)})
    return nn.Sequential(nn.Linear(k, n)), decoded(data, kind)


def test_every_type_that_diffusers_reads_is_read():
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES

    assert {kind.name for kind in SUPPORTED_GGUF_QUANT_TYPES} <= {*TYPES, "BF16"}


@pytest.mark.parametrize("kind", TYPES)
def test_a_weight_has_its_own_values_and_size_and_is_written_and_saved(kind, tmp_path):
    model, expected = layer_file(path := tmp_path / "model.gguf", kind)
    assert torch.equal(qinductor.read_checkpoint(path)["0.weight"].dequantize(torch.float32), expected)
    qinductor.load_(model, path)
    held = sum(x.nbytes for x in model.buffers())
    assert held < 1.03 * blocks(kind, 24, 512).nbytes
    with pytest.warns(qinductor.QinductorWarning, match="ComfyUI will not load"):
        qinductor.save(model, tmp_path / "own.safetensors")
    assert torch.equal(
        qinductor.load_(nn.Sequential(nn.Linear(512, 24)), tmp_path / "own.safetensors")[0].weight, expected
    )
    model[0].weight.copy_(other := torch.randn(24, 512))
    assert sqnr(model[0].weight.clone(), other) > 6 * TYPES[kind].codes.bits - 11


QUICK = [("Q8_0", 70), ("Q4_K", 70), ("Q5_0", 70), ("Q5_K", 1), ("Q6_K", 5), ("IQ4_XS", 70)]
OTHERS = ["Q4_0", "Q4_1", "Q5_1", "Q2_K", "Q3_K", "IQ4_NL"]


@pytest.mark.parametrize(
    ("kind", "rows"), QUICK + [pytest.param(kind, 70, marks=pytest.mark.slow) for kind in OTHERS]
)
def test_the_kernels_read_it(kernels, tmp_path, kind, rows):
    model, weight = layer_file(tmp_path / "model.gguf", kind)
    qinductor.load_(model, tmp_path / "model.gguf", device=kernels)
    x = torch.randn(rows, 512)
    assert sqnr(compiled(model, check_kernels=True)(x.to(kernels)).cpu(), x @ weight.T) > 35
    assert_ran_on_kernels()


def test_other_tensors_are_read_in_float_and_in_their_recorded_shapes(tmp_path):
    table, matrix, half = blocks("Q4_K", 9, 256), blocks("Q8_0", 2, 256), torch.randn(3, 4).bfloat16()
    tensors = {
        "conv.weight": (table, "Q4_K"),
        "a.weight": (matrix, "Q8_0"),
        "b.weight": (half.view(torch.uint8).numpy(), "BF16"),
    }
    file = write(tmp_path / "any.name", tensors, {"conv.weight": [16, 16, 3, 3], "a.weight": [8, 64]})
    checkpoint = qinductor.read_checkpoint(file)
    assert torch.equal(checkpoint["conv.weight"], decoded(table, "Q4_K").view(16, 16, 3, 3))
    assert torch.equal(checkpoint["a.weight"].dequantize(), decoded(matrix, "Q8_0").view(8, 64))
    assert torch.equal(checkpoint["b.weight"], half)


def test_it_is_inspected_and_converted(tmp_path, capsys):
    large, small = blocks("Q5_K", 64, 256), blocks("Q8_0", 8, 256)
    source = str(write(tmp_path / "in.gguf", {"a.weight": (large, "Q5_K"), "b.weight": (small, "Q8_0")}))
    assert not cli.main(["inspect", source, "--json"])
    assert json.loads(capsys.readouterr().out)["layouts"]["gguf_q5_k"] == {"layers": 1, "bytes": large.nbytes}
    assert not cli.main(
        ["convert", source, str(tmp_path / "out.sft"), "--scheme", "int8", "--min-features", "64"]
    )
    result = qinductor.read_checkpoint(tmp_path / "out.sft")
    assert 38 < sqnr(result["a.weight"].dequantize(), decoded(large, "Q5_K")) < 60
    assert torch.equal(result["b.weight"], decoded(small, "Q8_0").bfloat16())


def test_a_bad_file_is_refused_by_name_and_changes_nothing(tmp_path):
    model, _ = layer_file(path := tmp_path / "model.gguf", "Q4_K")
    whole, before = path.read_bytes(), model[0].weight.clone()
    nan = blocks("Q8_0", 24, 512)
    nan[3, :2] = 0xFF
    cases = [(whole[:length], "cut off") for length in (4, 6, 20, 60, 100, 150, 3000, len(whole) - 40)]
    cases += [(whole[:4] + b"\x09" + whole[5:], "version 9")]
    for tensor, cause in (
        ((blocks("IQ2_XS", 24, 512), "IQ2_XS"), "IQ2_XS is not among"),
        ((nan, "Q8_0"), "NaN"),
        ((blocks("Q4_0", 24, 256), "Q4_0"), "must have"),
    ):
        cases += [
            (write(path, {"0.weight": tensor, "0.bias": (np.zeros(24, "f2"), None)}).read_bytes(), cause)
        ]
    for data, cause in cases:
        path.write_bytes(data)
        with pytest.raises(CheckpointError, match=cause):
            qinductor.load_(model, path)
        assert torch.equal(model[0].weight, before)


def from_diffusers(kind):
    layers = [GGUFLinear(256, 256, compute_dtype=torch.float32) for _ in range(2)]
    for seed, layer in enumerate(layers):
        layer.weight = GGUFParameter(torch.from_numpy(blocks(kind, 256, 256, seed)), quant_type=T[kind])
    return nn.Sequential(layers[0], nn.GELU(), layers[1])


def test_layers_that_diffusers_loaded_are_fused_each_in_its_own_type():
    x, run = torch.randn(40, 256), Rewriter(lambda model, x: model(x))
    for kind in ("Q4_0", "IQ4_NL", "Q6_K"):  # the first two have blocks of one size
        model = from_diffusers(kind)
        assert 30 < sqnr(run(model, x), model(x)) < 100
        assert ({*run.layers.values()}, run.fusions["gelu+quantize"]) == ({f"gguf_{kind.lower()}"}, 1)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K"])
def test_layers_that_diffusers_loaded_run_under_inductor(kind):
    model, x = from_diffusers(kind).to(DEVICE), torch.randn(40, 256, device=DEVICE)
    assert 30 < sqnr(compiled(model)(x), model(x)) < 100
    assert [(layer.name, layer.scheme) for layer in qinductor.report().layers] == [
        (name, f"gguf_{kind.lower()}") for name in "02"
    ]
