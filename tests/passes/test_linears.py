"""Linear layers through the whole backend: on the kernels, and on the CPU by the ops' definitions."""

import pytest
import torch
import torch.nn.functional as F
from helpers import SQNR, assert_ran_on_kernels, assert_rows_close, compiled, schemes, sqnr
from models import tiny_flux, tiny_flux_inputs
from torch import nn

import qinductor

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture(params=["kernels", "definitions"])
def device(request):
    if request.param == "definitions":
        yield torch.device("cpu")
        assert {"definition" in kernel.choice for kernel in qinductor.report().kernels} == {True}
    else:
        yield request.getfixturevalue("kernels")
        assert_ran_on_kernels()


@pytest.mark.short
@pytest.mark.parametrize(("scheme", "rows"), [("fp8", 32), ("int8", 32), ("fp8_block", 32), ("int8", 8)])
def test_zeros_give_the_bias_and_trouble_stays_in_its_row(device, scheme, rows):
    layer, x = nn.Linear(256, 64).to(device, BF16), torch.randn(rows, 256).to(device, BF16)
    layer.weight[3] = 0
    run = compiled(layer, scheme=scheme)
    x[1], x[4, 9], x[6, 200] = 0, torch.nan, torch.inf
    y, finite = run(x), x.isfinite().all(-1)
    assert torch.equal(y.isfinite().all(-1), finite)
    assert not y[~finite].isfinite().any()
    assert_rows_close(y[finite], layer(x)[finite], SQNR[scheme.removesuffix("_block")])
    assert torch.equal(y[1], layer.bias)
    assert (y[finite, 3] == layer.bias[3]).all()
    assert (run(torch.zeros_like(x)) == layer.bias).all()
    layer.weight.zero_()
    assert (run(torch.randn_like(x)) == layer.bias).all()
    assert schemes() == [scheme]


@pytest.mark.parametrize("scheme", SQNR)
@pytest.mark.parametrize("rows", [2, 17])
def test_float16_is_scaled_before_it_is_narrowed(device, scheme, rows):
    layer = nn.Linear(3072, 256).to(device, FP16)
    run = compiled(layer, scheme=scheme)
    for size in (10, 1000):
        x = (size * torch.randn(rows, 3072)).to(device, FP16)
        assert_rows_close(run(x), layer(x), SQNR[scheme])
    assert schemes() == [scheme]


class WideResidual(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.gate = nn.Linear(64, 64).half(), nn.Parameter(torch.full((64,), 1e4))

    def forward(self, x):
        return x + self.gate * self.layer(F.layer_norm(x, (64,)).half())


def test_a_float32_residual_stays_float32_in_a_float16_model(device):
    model, x = WideResidual().to(device), 1e6 * torch.randn(2, 9, 64, device=device)
    y = compiled(model, scheme="int8")(x)
    assert y.dtype == FP32
    assert_rows_close(y - x, model(x) - x, SQNR["int8"])
    assert qinductor.report().fusions == {"norm+quantize": 1, "gemm+gate+residual": 1}


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_autocast_over_float32_weights(device, where):
    model = nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64)).to(device)
    x = torch.randn(20, 64, device=device)

    def in_autocast(function):
        def call(x):
            with torch.autocast(device.type, BF16):
                return function(x)

        return call

    run = (
        in_autocast(compiled(model, scheme="int8"))
        if where == "outside"
        else compiled(in_autocast(model), scheme="int8")
    )
    assert_rows_close(run(x), in_autocast(model)(x), SQNR["int8"])
    assert schemes() == ["int8"]


@pytest.mark.parametrize(("scheme", "dtype"), [("fp8", BF16), ("int8", FP16), ("fp8", FP32)])
def test_any_number_of_rows_and_sizes_that_divide_nothing(device, scheme, dtype):
    layer = nn.Linear(250, 130).to(device, dtype)
    run = compiled(layer, dynamic=True, scheme=scheme)
    for rows in (17, 16, 1, 0, 200):
        x = torch.randn(rows, 250).to(device, dtype)
        assert_rows_close(run(x), layer(x), SQNR[scheme])
    assert schemes() == [scheme] * 3  # Dynamo gives 0 and 1 graphs of their own


def test_a_number_of_rows_that_depends_on_the_data(device):
    layer, x = nn.Linear(64, 32).to(device), torch.randn(40, 64, device=device)

    def routed(x, threshold):
        return layer(x[x[:, 0] > threshold])

    run = compiled(routed, scheme="int8")
    for threshold in torch.tensor([0.0, 1.0, 99.0], device=device):
        assert_rows_close(run(x, threshold), routed(x, threshold), SQNR["int8"])
    assert schemes() == ["int8"]


def test_code_after_a_kernel_is_not_lost_to_epilogue_fusion(kernels):
    layer, x = nn.Linear(64, 64).to(kernels, BF16), torch.randn(80, 64).to(kernels, BF16)

    def model(x):
        return layer(x * 2).relu() * 3

    assert_rows_close(compiled(model, scheme="int8", max_autotune=True)(x), model(x), 30)
    assert_ran_on_kernels()


def test_rotation_tames_outliers(kernels):
    layer, x = nn.Linear(512, 64).to(kernels), torch.randn(17, 512, device=kernels)
    x[:, 7] *= 200
    layer.weight[:, 7] = 0
    rotated, plain = (sqnr(compiled(layer, scheme="int8", rotate=on)(x), layer(x)) for on in (True, False))
    assert rotated > plain + 10
    assert [layer.rotation for layer in qinductor.report().layers] == [256, 1]


@pytest.mark.parametrize("scheme", SQNR)
def test_weight_only_leaves_activations_exact(scheme):
    layer = nn.Linear(64, 32, bias=False)
    run = compiled(layer, scheme=scheme, activations="float")
    weight = run(torch.eye(64))
    assert SQNR[scheme] < sqnr(weight, layer.weight.T) < 60
    x = torch.randn(64, 64)
    torch.testing.assert_close(run(x), x @ weight)


def test_a_row_too_wide_for_registers_runs_by_definition_and_says_so(kernels, monkeypatch):
    monkeypatch.setattr("qinductor.templates.rows.MAX_WIDTH", 100)
    layer, x = nn.Linear(128, 32).to(kernels), torch.randn(17, 128, device=kernels)
    with pytest.warns(qinductor.QinductorWarning, match="does not fit in registers"):
        y = compiled(layer, scheme="fp8", fx_graph_cache=False)(x)
    assert_rows_close(y, layer(x), SQNR["fp8"])


def test_gradients_are_exact_and_one_warning_names_no_grad():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, 8)), torch.randn(4, 32)
    model[1].requires_grad_(False)
    trained = [*model[0].parameters(), *model[2].parameters()]
    with torch.enable_grad():
        with pytest.warns(qinductor.QinductorWarning, match="no_grad") as caught:
            y = compiled(model)(x)
        torch.testing.assert_close(*(torch.autograd.grad(out.sum(), trained) for out in (y, model(x))))
    assert len([w for w in caught if w.category is qinductor.QinductorWarning]) == 1
    assert schemes() == [None] * 3


def test_a_frozen_backbone_is_quantized_under_a_trained_head():
    model, x = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 8)), torch.randn(4, 64)
    with torch.enable_grad():
        with pytest.warns(qinductor.QinductorWarning, match="no_grad"):
            y = compiled(model)(x)
        ours, theirs = (torch.autograd.grad(out.sum(), model[1].weight)[0] for out in (y, model(x)))
    assert sqnr(ours, theirs) > SQNR["int8"]
    assert schemes() == ["int8", None]


def test_a_frozen_layer_after_detach_is_quantized():
    first, frozen, x = nn.Linear(64, 64), nn.Linear(64, 64).requires_grad_(False), torch.randn(4, 64)

    def model(x):
        return frozen(F.gelu(first(x)).detach())

    with torch.enable_grad(), pytest.warns(qinductor.QinductorWarning, match="no_grad"):
        assert_rows_close(compiled(model)(x), model(x), SQNR["int8"])
    assert schemes() == [None, "int8"]


@pytest.mark.slow
def test_a_whole_flux_model(kernels):
    model, inputs = tiny_flux(1, 1).to(kernels, BF16), tiny_flux_inputs(20, device=kernels, dtype=BF16)
    assert sqnr(compiled(model, scheme="int8")(**inputs)[0], model(**inputs)[0]) > 30
    floats = {layer.name for layer in qinductor.report().layers if not layer.scheme}
    assert {name for name in floats if not name.startswith("time_text_embed")} == {
        "transformer_blocks.0.norm1.linear",
        "transformer_blocks.0.norm1_context.linear",
        "single_transformer_blocks.0.norm.linear",
        "norm_out.linear",
    }
    assert qinductor.report().fusions["norm+rope"] == 4
    assert_ran_on_kernels()


@pytest.mark.parametrize(
    ("double_blocks", "tokens"),
    [(0, (4, 6, 10, 13)), pytest.param(1, (64, 96, 160, 257), marks=pytest.mark.gpu)],
)
@pytest.mark.slow
def test_new_sizes_cost_no_more_graphs_than_in_stock_inductor_and_no_tuning(kernels, double_blocks, tokens):
    sizes = [*((count, 1) for count in tokens), (tokens[0], 2)]
    counters = torch._dynamo.utils.counters
    model = tiny_flux(double_blocks, 1).to(kernels)
    inputs = [tiny_flux_inputs(count, batch, kernels) for count, batch in sizes]

    def history(**how):
        torch.compiler.reset()
        counters.clear()
        model.compile_repeated_blocks(fullgraph=True, **how)
        for given in inputs:
            y = model(**given)[0]
            yield y, counters["stats"]["unique_graphs"], counters["inductor"]["select_algorithm_autotune"]

    # AOTAutograd without Inductor adds no guard of Inductor's, so it needs the fewest graphs of all.
    expected, fewest, _ = zip(*history(backend="aot_eager"), strict=True)
    actual, graphs, tunings = zip(
        *history(backend="qinductor", options={"min_features": 0, "scheme": "int8"}), strict=True
    )
    assert graphs == fewest
    assert tunings[1] == tunings[3]
    assert min(map(sqnr, actual, expected)) > 35
    assert_ran_on_kernels()
