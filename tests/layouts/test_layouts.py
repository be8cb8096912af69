"""The contract that every layout keeps, and the bytes that ComfyUI's own tools write."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
import vectors
from helpers import Rewriter, sqnr
from safetensors.torch import save_file
from torch import nn

import qinductor
from qinductor import Layout, layouts
from qinductor.checkpoints.formats.comfy import FORMATS
from qinductor.ops import packing

NORMAL_QUANTILES = torch.special.ndtri(torch.linspace(0.03, 0.97, 16)).tolist()
USERS = [
    Layout("users_quantiles", "uint4", group=64, levels=NORMAL_QUANTILES, group_scale="bfloat16"),
    Layout("users_uint5", "uint5", group=32, offsets=True, rotation=64),
    Layout("users_int6", "int6"),
]
SCHEMES = [*layouts.names(), *(layout.name for layout in USERS)]


@pytest.fixture(autouse=True)
def _users_layouts(monkeypatch):
    monkeypatch.setattr(layouts, "_registry", dict(layouts._registry))
    for layout in USERS:
        qinductor.register_layout(layout)


def least_decibels(scheme):
    """What the codes leave of normal noise: about 6 dB for each bit that tells magnitudes apart."""
    codes = layouts.named(scheme).codes
    if codes.bits == 4:
        return 15.5
    return 6 * codes.mantissa + 12.5 if codes.mantissa else 6 * codes.bits - 12


def quantized(weight, scheme, **options):
    layer = nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    layer.weight.copy_(weight)
    return qinductor.quantize_(layer, scheme=scheme, min_features=0, **options)


def random_weight(scheme, seed):
    chance = random.Random(seed)
    multiple = {"convrot_w4a4": 64, "asym_w4a8_int8": 16, "w6a8_int8": 32}.get(scheme, 1)
    k = -(-chance.randint(64, 300) // multiple) * multiple
    dtype = chance.choice([torch.bfloat16, torch.float16, torch.float32])
    return (torch.randn(chance.randint(1, 300), k) * 10 ** chance.uniform(-3, 2)).to(dtype)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_any_shape_is_quantized_saved_and_loaded(scheme, tmp_path):
    for seed in range(4):
        weight = random_weight(scheme, seed)
        layer = quantized(weight, scheme)
        assert sqnr(layer.weight.float(), weight) > least_decibels(scheme)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            qinductor.save(layer, tmp_path / "layer.sft")
        assert len(caught) == (scheme not in (*FORMATS, "int8", "int8_per_tensor"))
        assert all("ComfyUI will not load" in str(warning.message) for warning in caught)

        loaded = qinductor.load_(
            nn.Linear(*weight.shape[::-1], device="meta", dtype=weight.dtype), tmp_path / "layer.sft"
        )
        assert loaded.state_dict().keys() == layer.state_dict().keys()
        x = torch.randn(3, weight.shape[1], dtype=weight.dtype)
        assert torch.equal(loaded(x), layer(x))
        assert torch.equal(
            qinductor.read_checkpoint(tmp_path / "layer.sft")["weight"].dequantize().to(weight.dtype),
            layer.stored_weight.dequantize().to(weight.dtype),
        )


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("seed", [0, 7])
def test_zeros_stay_zeros(scheme, seed):
    weight = torch.randn(40, 512)
    weight[3], weight[5, 256:] = 0, 0
    decoded = quantized(weight, scheme, stochastic_rounding=seed).weight.clone()
    assert decoded.isfinite().all()
    assert decoded[3].abs().max() < 1e-20
    assert decoded[5, 256:].abs().max() < 1e-20
    assert quantized(weight * 0, scheme, stochastic_rounding=seed).weight.abs().max() < 1e-20


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_nan_does_not_vanish(scheme):
    weight = torch.randn(4, 64)
    weight[1, 7] = torch.nan
    assert not quantized(weight, scheme).weight[1, 7].isfinite()


@pytest.mark.parametrize("scheme", SCHEMES)
def test_stochastic_rounding_is_seeded_and_unbiased(scheme):
    weight = torch.randn(1, 256).expand(2048, -1)  # rows of one value round independently
    first, again, other = (quantized(weight, scheme, stochastic_rounding=s).weight.clone() for s in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    error = first - weight
    assert (error.mean(0).abs() < 5 * error.std(0) / 2048**0.5 + 2e-3 * error.std()).all()


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("rows", [3, 32])
def test_each_layout_is_a_scheme_and_both_ways_to_it_agree(scheme, rows):
    layer, x = nn.Sequential(nn.Linear(256, 72)), torch.randn(rows, 256)
    layer[0].weight[5], x[1] = 0, 0
    expected, one_line = layer(x), Rewriter(layer, scheme=scheme)
    y = one_line(x)
    assert list(one_line.layers.values()) == [scheme]
    assert sqnr(y, expected) > min(least_decibels(scheme), 28) - 1.5
    torch.testing.assert_close(y[1], layer[0].bias)
    torch.testing.assert_close(y[:, 5], expected[:, 5])

    in_place = Rewriter(qinductor.quantize_(layer, scheme=scheme, min_features=0))
    assert torch.equal(in_place(x), y)
    assert list(in_place.layers.values()) == [scheme]
    assert sqnr(layer(x), y) > 27.5


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("width", [1, 31, 32, 100])
def test_packing_loses_nothing(bits, width):
    fields = torch.randint(2**bits, (3, width), dtype=torch.uint8)
    packed = packing.pack(fields, bits)
    assert packed.shape == (3, packing.row_bytes(width, bits))
    assert torch.equal(packing.unpack(packed, bits, width), fields)


COMFY = vectors.cases(
    *(f"comfy_{name}" for name in ("fp8", "int8", "mxfp8", "mxfp8_e8m0_dtype", "nvfp4", "w4a4", "w4a8"))
)


@pytest.mark.parametrize(("file", "case"), [*COMFY, *vectors.cases("unmarked_lookalikes")])
def test_upstreams_bytes_decode_to_upstreams_values(file, case):
    weight, (_, reference) = (
        qinductor.read_checkpoint(vectors.path(file))[f"{case}.weight"],
        vectors.case(file, case),
    )
    n, k = reference["w"].shape
    expected = reference["dequant_f32"]
    torch.testing.assert_close(
        weight.dequantize(torch.float32)[:n, :k],
        expected,
        rtol=1e-6,
        atol=1e-6 * expected.abs().max() * (weight.layout.rotation > 1),
    )
    if "dequant" in reference:
        assert (
            weight.dequantize(reference["w"].dtype)[:n, :k] == reference["dequant"]
        ).float().mean() > 0.999


@pytest.mark.parametrize(("file", "case"), COMFY)
def test_upstreams_layers_run_and_are_written_back_byte_for_byte(file, case, tmp_path):
    stored, reference = vectors.case(file, case)
    save_file(stored, tmp_path / "in.safetensors")
    n, k = reference["w"].shape
    layer = qinductor.load_(nn.Linear(k, n, "bias" in stored, "meta"), tmp_path / "in.safetensors")
    if "x" in reference:
        x, expected = reference["x"].float(), reference["y_f32"]
        exact = F.linear(x * stored.get("pre_quant_scale", 1), reference["dequant_f32"], layer.bias)
        # Upstream rounds the input further than we do, unless the file has a scale for that.
        least = 45 if "static" in case or "no_input" in case else min(sqnr(exact, expected) - 0.1, 90)
        assert sqnr(layer(x), expected) > least

    if case != "with_correction":
        qinductor.save(layer, tmp_path / "out.safetensors")
        written = vectors.load_file(tmp_path / "out.safetensors")
        assert written.keys() == stored.keys()
        for name in stored.keys() - {"comfy_quant", "bias"}:
            assert written[name].shape == stored[name].shape
            assert torch.equal(
                written[name].flatten().view(torch.uint8), stored[name].flatten().view(torch.uint8)
            )


@pytest.mark.parametrize(
    ("file", "case"),
    [
        (file, case)
        for file, case in COMFY
        if case in ("e4m3_static", "convrot256", "padded", "g256", "default")
    ],
)
def test_our_codes_are_as_near_as_upstreams(file, case):
    _, reference = vectors.case(file, case)
    scheme, weight = vectors.metadata(file, "cases")[case]["format"], reference["w"].float()
    assert (
        sqnr(quantized(weight, scheme).weight.clone(), weight) > sqnr(reference["dequant_f32"], weight) - 0.3
    )


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"element": "int9"}, "element must be one of"),
        ({"element": "uint4", "group": 8}, "needs offsets or levels"),
        ({"element": "uint2", "levels": [0, 1]}, "needs 4 levels"),
        ({"element": "int4", "rotation": 48}, "power of two"),
    ],
)
def test_a_layout_that_makes_no_sense_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        Layout("mine", **fields)


def test_a_name_is_registered_once():
    with pytest.raises(ValueError, match="already named 'int8'"):
        qinductor.register_layout(Layout("int8", "int4"))


def test_six_bits_are_read_and_written_under_comfyuis_name(tmp_path):
    stored, reference = vectors.case(*next(pair for pair in COMFY if pair[1] == "six_bit"))
    stored["comfy_quant"] = torch.tensor(
        [*b'{"format": "w6a8_int8", "convrot_groupsize": 64}'], dtype=torch.uint8
    )
    save_file(stored, path := tmp_path / "m.sft")
    weight = qinductor.read_checkpoint(path)["weight"]
    assert sqnr(weight.dequantize(torch.float32), reference["dequant_f32"]) > 100
    qinductor.save(quantized(reference["w"], "w6a8_int8"), path)
    assert b'"format": "w6a8_int8"' in path.read_bytes()
    assert sqnr(qinductor.read_checkpoint(path)["weight"].dequantize(torch.float32), reference["w"]) > 30
