"""How each layout reaches the matrix instructions of each device, and the kernels that unpack."""

from dataclasses import asdict

import pytest
import torch
import torch.nn.functional as F
import vectors
from helpers import Rewriter, assert_ran_on_kernels, compiled, schemes, sqnr
from safetensors.torch import save_file
from torch import nn

import qinductor
from qinductor import hardware
from qinductor.hardware import Target
from qinductor.ops import fused, packing, prims
from qinductor.ops import recipe as recipes
from qinductor.ops.packing import ELEMENTS, Packing
from qinductor.ops.recipe import Call

BF16, FP8, INT8 = torch.bfloat16, torch.float8_e4m3fn, torch.int8


def surrounded(tensor, device):
    """The tensor in memory that holds 0xFF on both sides."""
    raw = tensor.contiguous().view(torch.uint8)
    memory = torch.full((raw.numel() + 1024,), 0xFF, dtype=torch.uint8, device=device)
    return memory[512:-512].view(raw.shape).copy_(raw).view(tensor.dtype).detach()


def random_packed(element, n, k, group, scales, extra, device):
    """Any bytes at all, with every bit of the padding set."""
    codes = ELEMENTS[element]
    fields = torch.full(
        (n, packing.row_bytes(k, codes.bits) * 8 // codes.bits), 2**codes.bits - 1, dtype=torch.uint8
    )
    fields[:, :k] = torch.randint(2**codes.bits, (n, k)) & (0xF6 if codes.mantissa > 1 else 0xFF)  # not a NaN
    shape = (n, -(-k // (group or k)))
    group_scales = (
        torch.rand(shape).to(BF16)
        if scales == 23
        else torch.randint(120, 130, shape).byte()
        if scales == 0
        else torch.randint(0, 100, shape).byte()
    )
    parts = (
        packing.pack(fields, codes.bits).view(torch.uint8 if extra == "bytes" else codes.dtype),
        group_scales if group else None,
        torch.randn(shape) if extra == "offsets" else None,
        torch.randn(16) if extra == "table" else None,
    )
    form = Packing(k, *codes[:3], group, scales, extra == "table")
    return form, [None if part is None else surrounded(part, device) for part in parts]


PACKINGS = [
    ("e2m1", 96, 16, 3, ""),
    ("e2m1", 160, 32, 0, ""),
    ("e4m3", 72, 32, 0, ""),
    ("e5m2", 50, 0, 23, "bytes"),
    ("uint4", 1040, 16, 3, "table"),
    ("int7", 136, 34, 23, ""),
    ("uint3", 33, 33, 23, "offsets"),
]


@pytest.mark.parametrize(("element", "k", "group", "scales", "extra"), PACKINGS)
def test_unpacking_kernels_give_the_definitions_values_and_read_no_padding(
    kernels, tile_kernels, element, k, group, scales, extra
):
    form, parts = random_packed(element, 37, k, group, scales, extra, kernels)
    operands, text = recipes.encode(Call(prims.unpack, tuple(parts), asdict(form)))
    values = form.values(*parts)
    run = tile_kernels.compile(
        lambda site, operands: fused.map_rows(operands, text, torch.float32, [0, 1], site)
    )
    for result in run(operands):
        torch.testing.assert_close(result, values, rtol=0, atol=1e-6 * (extra == "offsets"))

    packed = form.text

    def gemm(site, x, w, group_scales, offsets, table):
        rest = (group_scales, None, packed, offsets, table)
        return fused.scaled_mm(x, w, [], "rescale(t0, None, None, None)", torch.float32, True, site, *rest)

    x = surrounded(torch.randn({96: 1, 160: 33}.get(k, 2), k).to(BF16), kernels)
    exact = torch.equal(values, values.to(BF16).float())  # the matrix instruction takes bfloat16
    for result in tile_kernels.compile(gemm)(x, *parts):
        assert sqnr(result, x.float() @ values.t(), -1) > (100 if exact else 48)


@pytest.mark.parametrize("group", [8, 32, 128])
def test_sylvesters_rotation(kernels, tile_kernels, group):
    x = torch.randn(5, 384, device=kernels).to(BF16)
    run = tile_kernels.compile(
        lambda site, x: fused.map_rows([x], f"rotate(t0, group={group})", BF16, [0, 1], site)
    )
    for result in run(x):
        assert sqnr(result, prims.rotate(x.float(), group=group), -1) > 48


class Mlp(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.RMSNorm(width),
            nn.Linear(width, 2 * width),
            nn.Linear(width, width),
        )

    def forward(self, x):
        a, b = self.up(self.norm(x)).chunk(2, -1)
        return self.down(F.silu(a) * b)


def check_on_kernels(model, scheme, rows, decibels, **options):
    x = torch.randn(rows, model.up.in_features, dtype=BF16, device=model.norm.weight.device)
    assert sqnr(compiled(model, **options)(x), model(x)) > decibels
    assert schemes() == [scheme] * 2
    assert_ran_on_kernels()
    assert {"norm+quantize", "silu+mul+quantize"} <= set(qinductor.report().fusions)
    return [kernel.choice for kernel in qinductor.report().kernels if kernel.op == "scaled_mm"]


ON_GPU = ["mxfp8", "mxfp4", "convrot_w4a4", "float8_e4m3fn", "int8_per_tensor"]


@pytest.mark.parametrize(
    "scheme",
    [
        pytest.param("nvfp4", marks=pytest.mark.short),
        "asym_w4a8_int8",
        "float8_e5m2",
        *(pytest.param(scheme, marks=pytest.mark.gpu) for scheme in ON_GPU),
    ],
)
@pytest.mark.parametrize("rows", [1, 33])
def test_stored_weights_run_on_the_kernels_with_their_producers(kernels, scheme, rows):
    model = qinductor.quantize_(
        Mlp(1024 if kernels.type == "cuda" else 64).to(kernels, BF16), scheme=scheme, min_features=0
    )
    choices = check_on_kernels(model, scheme, rows, 38 if rows == 1 else 22)
    assert all(("weight-only" in choice) == (rows == 1) for choice in choices)


@pytest.mark.parametrize(("scheme", "decibels"), [("mxfp8", 23), ("mxfp4", 11), ("nvfp4", 13)])
def test_blackwells_kernel_on_emulated_instructions(kernels, pretend, scheme, decibels):
    present = hardware.target_of(kernels)
    if scheme == "nvfp4" and kernels.type == "cuda" and not present.has_block_scaling:
        pytest.skip("on a GPU, Triton emulates only power-of-two scales")
    pretend(type("Emulating", (type(present),), {"has_block_scaling": True})(**asdict(present)))
    model = qinductor.quantize_(Mlp(128).to(kernels, BF16), scheme=scheme, min_features=0)
    x = torch.randn(33, 128, dtype=BF16, device=kernels)
    y = compiled(nn.Sequential(model.down), fx_graph_cache=False)
    assert sqnr(y(x), Rewriter(nn.Sequential(model.down))(x)) > 35
    assert "microscaled" in qinductor.report().layers[0].kernel
    assert sqnr(Rewriter(model)(x), model(x)) > decibels


def gemm_operands(run):
    gemms = [node for node in run.graphs[-1].gm.graph.nodes if node.target is fused.scaled_mm]
    return [tuple(arg.meta["example_value"].dtype for arg in node.args[:2]) for node in gemms]


@pytest.mark.parametrize(
    ("target", "scheme", "operands"),
    [
        ("sm_90", "nvfp4", (FP8, FP8)),
        ("sm_90", "convrot_w4a4", (INT8, INT8)),
        ("sm_90", "float8_e5m2", (FP8, torch.float8_e5m2)),
        ("sm_86", "nvfp4", (INT8, INT8)),
        ("sm_86", "float8_e4m3fn", None),
        ("sm_86", "mxfp8", None),
        ("sm_120", "nvfp4", (torch.uint8, torch.uint8)),
        ("gfx942", "float8_e4m3fn", (torch.float8_e4m3fnuz,) * 2),
    ],
)
def test_each_device_multiplies_in_its_best_type(pretend, target, scheme, operands):
    pretend(Target(target, triton=(3, 7)))
    model, x = (
        qinductor.quantize_(nn.Sequential(nn.Linear(256, 64)), scheme=scheme, min_features=0),
        torch.randn(40, 256),
    )
    run = Rewriter(model)
    assert sqnr(run(x), model(x)) > (100 if not operands else 18 if target == "sm_120" else 27)
    assert run.layers == {"0": scheme}
    assert gemm_operands(run) == ([operands] if operands else [])
    # The user can decline every error but that of the stored codes.
    assert sqnr(Rewriter(model, activations="float")(x), model(x)) > 100


@pytest.mark.parametrize("rows", [2, 40])
def test_fp8_weights_run_weight_only_on_a_card_without_the_type(kernels, pretend, rows):
    present = hardware.target_of(kernels)
    pretend(type("WithoutFp8", (type(present),), {"fp8": None})(**asdict(present)))
    model = qinductor.quantize_(Mlp(64).to(kernels, BF16), scheme="float8_e4m3fn", min_features=0)
    check_on_kernels(model, "float8_e4m3fn", rows, 38, fx_graph_cache=False)


@pytest.mark.parametrize("scheme", ["mxfp8", "mxfp4"])
def test_mx_weights_lose_nothing_on_their_way_to_fp8(scheme):
    model = nn.Sequential(nn.Linear(256, 64, False))
    model[0].weight.mul_(torch.logspace(-1, 1, 256))
    identity = torch.eye(256) * 448
    torch.testing.assert_close(
        Rewriter(qinductor.quantize_(model, scheme=scheme, min_features=0))(identity),
        model(identity),
        rtol=0,
        atol=1e-2,
    )


@pytest.mark.parametrize("case", ["e4m3_static", "e5m2_static", "e4m3_no_input_scale"])
def test_fp8_inputs_are_rounded_as_comfyui_rounds_them(kernels, tmp_path, case):
    stored, reference = vectors.case("comfy_fp8", case)
    save_file(stored, tmp_path / "layer.sft")
    layer = nn.Linear(*reference["w"].shape[::-1], "bias" in stored)
    x, expected = (reference[name].float().repeat(8, 1).to(kernels) for name in ("x", "y_f32"))
    x[0, 0] = torch.inf
    y = compiled(nn.Sequential(qinductor.load_(layer, tmp_path / "layer.sft", device=kernels)))(x)
    assert_ran_on_kernels()
    assert sqnr(y[1:], expected[1:]) > 50
    assert not y[0].isfinite().any()

    # The file's scale saturates some of this input, and scales of its own do not.
    model = nn.Sequential(qinductor.load_(layer, tmp_path / "layer.sft", recalculate_input_scales=True))
    assert (
        sqnr(Rewriter(model)(x[1:]), F.linear(x[1:], reference["dequant_f32"].to(kernels), layer.bias)) > 28
    )


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ckpt_mixed", "ckpt_sdnq", "ckpt_flux_tiny"])
def test_whole_checkpoints_on_the_kernels(kernels, name):
    if name == "ckpt_flux_tiny":
        model, inputs = vectors.tiny_flux(), vectors.flux_inputs(kernels) | {"return_dict": False}
    else:
        model, inputs = vectors.stack_for(name), {"x": torch.randn(1, 40, 48, device=kernels)}
    qinductor.load_(model, vectors.path(name), device=kernels)
    assert sqnr(compiled(model)(**inputs)[0], model(**inputs)[0]) > 20
    assert_ran_on_kernels()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["nvfp4", "convrot_w4a4"])
def test_unpacked_weights_share_one_buffer_in_a_dynamic_cuda_graph(scheme):
    model = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda", dtype=BF16) for _ in range(8)))
    qinductor.quantize_(model, scheme=scheme)
    run, x = compiled(model, dynamic=True), torch.randn(100, 2048, device="cuda", dtype=BF16)
    for rows in (100, 2, 65):
        assert sqnr(run(x[:rows]), model(x[:rows])) > 20
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    run(x)
    assert torch.cuda.max_memory_allocated() - held < 2 * 2048**2
    replayed = compiled(model, mode="reduce-overhead")
    for _ in range(3):
        model[7].weight.neg_()
        assert sqnr(replayed(x), model(x)) > 20
