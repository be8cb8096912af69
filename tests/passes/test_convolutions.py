"""Convolutions in a model: which are quantized, what is fused into them, and what they give."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from convolutions import on_decoded_operands, random_layer
from helpers import DEVICE, SQNR, Rewriter, assert_ran_on_kernels, compiled, sqnr
from torch import nn

import qinductor
from qinductor import cli


def rewritten(model, **options):
    return Rewriter(model, **{"conv": True, "scheme": "fp8", **options})


def traced(model, x):
    """What stock Inductor takes its strides from. After a reflection they are not those of eager code."""
    found = []

    def backend(gm, inputs):
        found.append(gm.graph.output_node().args[0][0].meta["example_value"])
        return gm

    torch.compile(model, backend=backend, dynamic=False)(x.clone())
    return found[0]


def same_strides(a, b):
    return all(n == 1 or s == t for n, s, t in zip(a.shape, a.stride(), b.stride(), strict=True))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(60))
def test_any_arguments_give_a_float_convolution_of_the_decoded_operands(seed):
    layer, x = random_layer(random.Random(seed), 1 + seed % 3)
    scheme, model = ("int8", "fp8")[seed % 2], nn.Sequential(layer)
    twin = copy.deepcopy(model)
    if seed % 4 > 1:
        qinductor.quantize_(twin, conv=True, scheme=scheme, min_features=0)
    run = rewritten(twin, scheme=scheme, conv=seed % 4 < 2)
    y = run(x)
    ((reported, _),) = run.graphs[0].context.layers
    assert (reported.scheme, reported.reason) == (scheme, None)
    assert sqnr(y, on_decoded_operands(layer, x, scheme, reported.rotation)) > 60
    assert sqnr(y, model(x)) > SQNR[scheme]
    assert same_strides(y, traced(twin, x))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    "first", [200, *(pytest.param(first, marks=pytest.mark.slow) for first in range(204, 224, 4))]
)
def test_any_arguments_are_right_under_inductor_on_the_cpu(first):
    drawn = [random_layer(random.Random(seed), 1 + seed % 3) for seed in range(first, first + 4)]
    layers, inputs = zip(*drawn, strict=True)
    scheme = ("int8", "fp8")[first // 4 % 2]
    twins = copy.deepcopy(layers)
    for twin in twins[::2]:
        qinductor.quantize_(twin, conv=True, scheme=scheme, min_features=0)
    results = compiled(SideBySide(twins), conv=True, scheme=scheme)(inputs)
    for layer, x, y, row in zip(layers, inputs, results, qinductor.report().layers, strict=True):
        assert (row.scheme, row.reason) == (scheme, None)
        assert sqnr(y, on_decoded_operands(layer, x, scheme, row.rotation)) > 42


class SideBySide(nn.ModuleList):
    """Several layers for the price of one compilation."""

    def forward(self, inputs):
        return [layer(x) for layer, x in zip(self, inputs, strict=True)]


@pytest.mark.parametrize("how", ["float", "stored", "decoded"])
def test_a_dimension_of_size_one_may_have_any_stride_under_inductor(how):
    cases = [
        (nn.Conv2d(64, 64, (3, 1), padding=(1, 0), groups=2), (1, 64, 13, 17)),
        (nn.Conv2d(32, 32, (1, 3), groups=2), (2, 32, 1, 19)),
        (nn.Conv3d(32, 32, (3, 1, 1), groups=2), (1, 32, 5, 7, 1)),
        (nn.Conv1d(32, 32, 1, groups=2), (1, 32, 21)),
    ]
    model, inputs = SideBySide(layer for layer, _ in cases), [torch.randn(shape) for _, shape in cases]
    expected = model(inputs)
    if how != "float":
        activations = "float" if how == "decoded" else "dynamic"
        qinductor.quantize_(model, conv=True, scheme="int8", min_features=0, activations=activations)
    assert min(map(sqnr, compiled(model, conv=how == "float")(inputs), expected)) > SQNR["int8"]
    assert [(x.scheme, bool(x.reason)) for x in qinductor.report().layers] == [("int8", how == "decoded")] * 4


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(100, 106))
def test_any_arguments_run_on_the_kernels(seed, kernels):
    layer, x = (part.to(kernels) for part in random_layer(random.Random(seed), 1 + seed % 3))
    scheme = ("int8", "fp8")[seed % 2]
    y = compiled(nn.Sequential(layer), conv=True, scheme=scheme)(x)
    assert_ran_on_kernels()
    # The kernel rotates in bfloat16, which moves some codes by a step.
    assert sqnr(y, on_decoded_operands(layer, x, scheme, qinductor.report().layers[0].rotation)) > 42
    assert same_strides(y, traced(layer, x))


class Block(nn.Module):
    def __init__(self, body, channels=32):
        super().__init__()
        self.norm, self.body = nn.GroupNorm(4, channels), body
        self.a, self.b = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.valid, self.one = nn.Conv2d(channels, channels, 3, stride=2), nn.Conv2d(channels, channels, 1)
        nn.init.normal_(self.norm.weight), nn.init.normal_(self.norm.bias)

    def forward(self, x):
        return self.body(self, x)


def swish(x):
    return x * torch.sigmoid(x)


def in_place(m, x):
    h = m.a(F.silu(m.norm(x), inplace=True))
    h += x
    return h


NORMED, SUM = "group_norm+silu+quantize", "conv+residual"
BODIES = {
    "resnet": (lambda m, x: x + m.b(F.silu(m.norm(m.a(swish(m.norm(x)))))), {NORMED: 2, SUM: 1}),
    "divided by one": (lambda m, x: (x + m.a(x)) / 1.0, {SUM: 1}),
    "in place": (in_place, {NORMED: 1, SUM: 1}),
    "time and residual": (lambda m, x: m.a(x) + x.mean((2, 3))[:, :, None, None] + x, {SUM: 2}),
    "a map for all channels": (lambda m, x: m.a(x) + x[0, 0], {SUM: 1}),
    "two convolutions": (lambda m, x: m.a(x) + m.b(x), {SUM: 1}),
    "1 x 1": (lambda m, x: m.one(m.norm(x)) + x, {"group_norm+quantize": 1, SUM: 1}),
    "no affine": (lambda m, x: m.a(F.group_norm(x, 32, eps=0.1)), {"group_norm+quantize": 1}),
    "zeros on one side": (lambda m, x: m.valid(F.pad(F.silu(m.norm(x)), (0, 1, 2, 0))), {NORMED: 1}),
    "reflected": (lambda m, x: m.valid(F.pad(F.silu(m.norm(x)), (1, 2, 0, 1), "reflect")), {NORMED: 1}),
    "upsampled": (lambda m, x: m.a(F.interpolate(F.silu(x), scale_factor=2.0)), {"silu+quantize": 1}),
    "miss: ones": (lambda m, x: m.a(F.pad(F.silu(x), (1, 1), value=1.0)), {}),
    "miss: cropped": (lambda m, x: m.a(F.pad(F.silu(x), (-1, 1))), {}),
    "miss: bilinear": (lambda m, x: m.a(F.interpolate(F.silu(x), scale_factor=2.0, mode="bilinear")), {}),
    "miss: norm read twice": (lambda m, x: m.a(F.silu(h := m.norm(x))) * h, {"silu+quantize": 1}),
    "miss: result read twice": (lambda m, x: ((h := m.a(x)) + x) * h, {}),
    "miss: added to itself": (lambda m, x: (h := m.a(x)) + h, {}),
    "miss: broadcast": (lambda m, x: m.a(x[:1]) + x, {}),
    "miss: alpha": (lambda m, x: torch.add(m.a(x), x, alpha=3), {}),
    "miss: written between": (lambda m, x: m.a(x) + x.mT.mul_(2).mT, {}),
    "an input that is written whole": (lambda m, x: m.a(x) + x.mul_(2), {"conv+residual": 1}),
}


@pytest.mark.parametrize("name", BODIES)
def test_what_is_fused(name):
    body, fusions = BODIES[name]
    block, x = Block(body), torch.randn(2, 32, 9, 10) * 3 + 1
    x = x.to(memory_format=(torch.contiguous_format, torch.channels_last)[len(name) % 2])
    run = rewritten(block, scheme="int8")
    y, expected = run(x.clone()), block(x.clone())
    assert run.fusions == fusions
    assert set(run.layers.values()) == {"int8"}
    assert sqnr(y, expected) > 30
    assert same_strides(y, traced(block, x))


def test_a_one_by_one_convolution_is_a_gemm():
    run = rewritten(nn.Sequential(nn.Conv2d(16, 8, 1, stride=2)))
    run(torch.randn(2, 16, 9, 9))
    assert [op for op, _ in run.ops] == ["quantize", "scaled_mm"]


@pytest.mark.parametrize(("gain", "shift"), [(1, 0), (1e-3, 0), (0.2, -1.3), (-1, -6), (0, 0)])
def test_the_norms_own_pass_gives_the_scale(gain, shift):
    block, x = Block(lambda m, x: m.a(F.silu(m.norm(x)))), torch.randn(2, 32, 9, 10)
    block.norm.weight.fill_(gain), block.norm.bias.fill_(shift)
    run = rewritten(block, scheme="int8", rotate=False)
    assert sqnr(run(x), on_decoded_operands(block.a, F.silu(block.norm(x)), "int8", 1)) > 36
    assert sqnr(run(x), block(x)) > 35
    assert [op for op, _ in run.ops] == ["map_rows", "scaled_conv"]


def test_a_large_mean_does_not_cancel_the_variance():
    block, x = Block(lambda m, x: m.a(m.norm(x))), torch.randn(1, 32, 16, 16) + 3000
    assert sqnr(rewritten(block, scheme="int8")(x), block.double()(x.double())) > 35


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_samples_do_not_touch_each_other(scheme, kernels):
    block = Block(lambda m, x: (m.a(x), m.b(F.silu(m.norm(x))))).to(kernels)
    x = torch.randn(5, 32, 4, 4, device=kernels)
    x[0], x[1, 3, 2, 1], x[2, 0, 1, 1] = 0, torch.nan, torch.inf
    x[3] *= 1e4
    for y, expected in zip(compiled(block, conv=True, scheme=scheme)(x), block(x), strict=True):
        assert not y[1:3].isfinite().any()
        assert sqnr(y[[0, 3, 4]], expected[[0, 3, 4]], (1, 2, 3)) > SQNR[scheme]
    assert_ran_on_kernels()


DECLINED = {
    "transposed": lambda: nn.ConvTranspose2d(128, 128, 3),
    "depthwise": lambda: nn.Conv2d(128, 256, 3, groups=128),
    "narrower than min_features": lambda: nn.Conv2d(128, 64, 3, padding=2),
    "tiny": lambda: nn.Conv2d(128, 128, 3, stride=4),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_where_the_kernel_cannot_win_the_report_says_why(reason):
    model, x = nn.Sequential(DECLINED[reason]()), torch.randn(1, 128, 16, 16)
    run = rewritten(model, min_features=1024)
    assert torch.equal(run(x), model(x))
    assert reason in run.layers["0"]

    expected = model(x)
    run = Rewriter(qinductor.quantize_(model, conv=True, scheme="int8", min_features=0), min_features=1024)
    assert model[0].weight_codes.dtype == torch.int8
    assert sqnr(run(x), model(x)) > 100 > sqnr(run(x), expected) > 40
    ((layer, _),) = run.graphs[0].context.layers
    assert layer.scheme == "int8"
    assert layer.reason.startswith(f"decoded for each call: {reason}")


@pytest.mark.parametrize(("dims", "scheme"), [(1, "fp8"), (2, "int8"), (3, "fp8")])
def test_transposed_convolutions_keep_quantized_weights(dims, scheme, tmp_path):
    def build():
        return getattr(nn, f"ConvTranspose{dims}d")(8, 12, 3, stride=2, padding=1, groups=2, device=DEVICE)

    layer, x, size = build(), torch.randn(2, 8, *[5] * dims, device=DEVICE), [10, 9, 10][:dims]
    expected = layer(x, output_size=size)
    qinductor.quantize_(layer, conv=True, scheme=scheme, min_features=0)
    with pytest.warns(qinductor.QinductorWarning, match="ComfyUI will not load"):
        qinductor.save(layer, tmp_path / "layer.sft")
    layer = qinductor.load_(build(), tmp_path / "layer.sft")
    assert layer.weight_codes.nbytes == layer.weight.numel()
    y = compiled(lambda x: layer(x, output_size=size))(x)
    assert sqnr(y, layer(x, output_size=size)) > 60
    assert sqnr(y, expected) > SQNR[scheme]
    assert "qinductor: 1 of 1 convolutions quantized (1 decoded for each call)" in str(qinductor.report())
    assert qinductor.report().layers[0].kind.startswith("transposed conv 3")


@pytest.mark.parametrize(
    ("scheme", "decibels"), [("nvfp4", 24), ("mxfp8", 24), ("convrot_w4a4", 35), ("asym_w4a8_int8", 35)]
)
def test_other_layouts_reach_the_kernel(scheme, decibels):
    model, x = nn.Sequential(nn.Conv2d(64, 16, 3)), torch.randn(2, 64, 8, 8)
    run = Rewriter(qinductor.quantize_(model, conv=True, scheme=scheme, min_features=0))
    assert sqnr(run(x), model(x)) > decibels
    assert "scaled_conv" in dict(run.ops)


def test_convolutions_are_left_alone_unless_asked_for():
    model, x = nn.Sequential(nn.Conv2d(8, 8, 3)), torch.randn(1, 8, 8, 8)
    with pytest.warns(qinductor.QinductorWarning, match="the option `conv`"):
        assert sqnr(compiled(model)(x), model(x)) > 100
    with pytest.warns(qinductor.QinductorWarning, match="the option `conv`"):
        assert type(qinductor.quantize_(model, min_features=0)[0]) is nn.Conv2d


@pytest.mark.parametrize("stored", [False, True])
def test_a_merge_into_the_weight_reaches_the_next_call(stored):
    model, x = nn.Sequential(nn.Conv2d(16, 16, 3)), torch.randn(1, 16, 8, 8)
    if stored:
        qinductor.quantize_(model, conv=True, scheme="int8", min_features=0)
    run = rewritten(model, scheme="int8")
    before = run(x)
    model[0].weight.data += torch.randn(16, 16, 3, 3) / 10
    assert sqnr(run(x), model(x)) > 35 > 5 > sqnr(run(x), before)
    assert len(run.graphs) == 1


@pytest.mark.parametrize("stored", [False, True])
def test_a_lora_takes_effect_unfused_and_merged(stored):
    from peft import LoraConfig, inject_adapter_in_model

    model, x = nn.Sequential(nn.Conv2d(16, 16, 3)), torch.randn(1, 16, 8, 8)
    if stored:
        qinductor.quantize_(model, conv=True, scheme="int8", min_features=0)
    before = model(x)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["0"], init_lora_weights=False), model)
    expected, run = model.eval()(x), rewritten(model, scheme="int8")
    assert sqnr(run(x), expected) > 35 > 10 > sqnr(before, expected)
    assert run.layers == {"0.base_layer": "int8", **{f"0.lora_{f}.default": "LoRA factor" for f in "AB"}}
    model[0].merge()
    assert sqnr(run(x), expected) > 33


@pytest.mark.parametrize("conv", [False, True])
def test_a_weight_that_a_quantized_linear_layer_computes(conv):
    model = Block(lambda m, x: F.conv2d(x, m.linear(m.seeds).view(32, 32, 3, 3)))
    model.seeds, model.linear = nn.Parameter(torch.randn(32, 64)), nn.Linear(64, 288)
    run, x = rewritten(model, scheme="int8", conv=conv), torch.randn(1, 32, 4, 4)
    assert sqnr(run(x), model(x)) > 35
    assert [reason.partition(",")[0] for reason in run.layers.values()] == ["int8", "the weight is computed"][
        : 1 + conv
    ]


def test_the_default_skips_are_for_convolutions_alone_and_can_be_replaced():
    def quantized(**options):
        model = nn.ModuleDict({"conv_in": nn.Conv1d(8, 8, 3), "conv_out": nn.Linear(8, 8)})
        qinductor.quantize_(model, conv=True, min_features=0, **options)
        return [hasattr(layer, "weight_codes") for layer in model.values()]

    assert (quantized(), quantized(skip=[])) == ([False, True], [True, True])


def test_a_file_is_quantized_as_it_is_loaded_but_not_converted(tmp_path, capsys):
    model, x = nn.Sequential(nn.Conv2d(16, 16, 3)), torch.randn(1, 16, 8, 8)
    qinductor.save(model, path := tmp_path / "float.sft")
    assert cli.main(["convert", str(path), str(tmp_path / "small.sft"), "--scheme", "int8"])
    assert "for convolutions, use load_" in capsys.readouterr().err
    loaded = qinductor.load_(copy.deepcopy(model), path, scheme="int8", conv=True, min_features=0)
    assert loaded[0].weight_codes.shape == (16, 144)
    assert sqnr(loaded(x), model(x)) > 40


def test_a_gradient_keeps_the_layer_in_float():
    model = nn.Sequential(nn.Conv1d(8, 8, 3))
    run = rewritten(model)
    with torch.enable_grad():
        run(torch.randn(1, 8, 8)).sum().backward()
    assert "gradients" in run.layers["0"]


def unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
    model = UNet2DModel(block_out_channels=(32, 64), layers_per_block=1, norm_num_groups=8, **blocks)
    return model.eval().to(memory_format=torch.channels_last)


def test_a_unet_keeps_its_unnormed_layers_in_float_and_fuses_the_rest():
    model = unet()
    run = rewritten(model, scheme="int8", min_features=128)
    x, step = torch.randn(2, 3, 24, 24), torch.tensor([500])
    assert sqnr(run(x, step).sample, model(x, step).sample) > 30
    convolutions = {name for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    in_float = {name.rpartition(".")[2] for name in convolutions if run.layers[name] != "int8"}
    assert in_float == {"conv_in", "conv_out", "conv_shortcut"}
    assert run.fusions == {NORMED: 16, SUM: 16}


@pytest.mark.parametrize("scheme", [pytest.param("fp8", marks=pytest.mark.short), "int8"])
@pytest.mark.slow
def test_a_decoder_block_takes_new_sizes_in_one_graph(scheme, kernels):
    from diffusers.models.unets.unet_2d_blocks import UpDecoderBlock2D

    block = UpDecoderBlock2D(32, 32, resnet_groups=4).eval().to(kernels, torch.bfloat16)
    run = compiled(block, dynamic=True, conv=True, scheme=scheme)
    for size in ((2, 32, 5, 7), (3, 32, 9, 6)):
        x = torch.randn(size, dtype=torch.bfloat16, device=kernels)
        assert sqnr(run(x), block(x)) > SQNR[scheme] - 3
    report = qinductor.report()
    assert (report.graphs, report.fusions[NORMED]) == (1, 2)
    assert "3 of 3 convolutions quantized" in str(report)
    assert_ran_on_kernels()


def test_under_autocast_by_the_definitions_too():
    block, x = Block(BODIES["resnet"][0]).to(DEVICE), torch.randn(2, 32, 8, 8, device=DEVICE)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y, expected = compiled(block, conv=True, scheme="int8")(x), block(x)
    assert y.dtype == expected.dtype
    assert sqnr(y - x, expected - x) > 30
    assert qinductor.report().fusions[NORMED] == 2


@pytest.mark.gpu
def test_cuda_graphs_replay_with_new_inputs_and_weights():
    block = Block(BODIES["resnet"][0], 128).cuda().half()
    run = compiled(block, conv=True, scheme="int8", mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(2, 128, 40, 24, device="cuda").half()
        block.b.weight.data.mul_(-1.5)
        assert sqnr(run(x) - x, block(x) - x) > 30
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
def test_an_image_beyond_32_bit_offsets():
    block = Block(lambda m, x: (m.a(x) + x, m.valid(x)), 128).cuda().bfloat16()
    x = torch.randn(1, 4200, 4200, 128, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)
    results = compiled(block, conv=True, scheme="int8")(x)
    for y, expected in zip(results, block(x[:, :, -40:]), strict=True):
        assert sqnr(y[:, :, -8:], expected[:, :, -8:]) > 33
