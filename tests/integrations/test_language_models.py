"""Gated MLPs, residual streams and decoding."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import DEVICE, Rewriter, assert_ran_on_kernels, compiled, sqnr
from models import randomize, tiny_llama
from torch import nn
from transformers.models.llama.modeling_llama import rotate_half

import qinductor

DECIBELS = {"int8": 33, "fp8": 21, "fp8_block": 21}


class Gated(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gate, self.up, self.both = nn.Linear(64, 128), nn.Linear(64, 128), nn.Linear(64, 256)
        self.down, self.hidden = nn.Linear(128, 64), hidden

    def forward(self, x):
        return self.down(self.hidden(self, x))


def of_halves(split, function):
    return lambda m, x: function(*split(m.both(x)))


GATES = {
    "two layers": (lambda m, x: F.silu(m.gate(x)) * m.up(x), "silu"),
    "the other order": (lambda m, x: m.up(x) * F.gelu(m.gate(x), approximate="tanh"), "gelu"),
    "chunk": (of_halves(lambda y: y.chunk(2, -1), lambda a, b: a * F.gelu(b)), "gelu"),
    "split": (of_halves(lambda y: y.split(128, -1), lambda a, b: torch.mul(a * a.sigmoid(), b)), "silu"),
    "slices": (of_halves(lambda y: (y[..., :128], y[..., 128:]), lambda a, b: F.silu(a).mul_(b)), "silu"),
    "interleaved": (of_halves(lambda y: (y[..., ::2], y[..., 1::2]), lambda a, b: F.silu(a) * b), "silu"),
    "T5's GELU": (lambda m, x: transformers.activations.NewGELUActivation()(m.gate(x)) * m.up(x), "gelu"),
    "ReLU": (lambda m, x: F.relu(m.gate(x)) * m.up(x), None),
    "a sum": (lambda m, x: F.silu(m.gate(x)) + m.up(x), None),
    "a factor for each row": (lambda m, x: F.silu(m.gate(x)) * m.up(x)[..., :1], None),
}


@pytest.mark.short
@pytest.mark.parametrize("case", GATES)
def test_spellings_of_gates(case):
    hidden, activation = GATES[case]
    model, x = Gated(hidden), torch.randn(2, 9, 64)
    run = Rewriter(model, scheme="int8")
    assert sqnr(run(x), model(x)) > 33
    fusions = {name for name in run.fusions if "shared" not in name}
    assert fusions == ({f"{activation}+mul+quantize"} if activation else set())
    assert [op for op, _ in run.ops] == ["quantize", "scaled_mm"] * 2


@pytest.mark.parametrize("scheme", DECIBELS)
def test_fusion_changes_nothing_and_a_returned_intermediate_is_right(kernels, scheme):
    model, x = Gated(GATES["two layers"][0]).to(kernels), torch.randn(18, 64, device=kernels)

    def both_ways(x):
        hidden = model.hidden(model, x)
        return model(x * 1), model.down(hidden), hidden

    fused, unfused, hidden = compiled(both_ways, scheme=scheme)(x)
    assert qinductor.report().fusions["silu+mul+quantize"] == 1
    assert sqnr(fused, unfused) > 45
    assert min(sqnr(fused, model(x)), sqnr(hidden, model.hidden(model, x))) > DECIBELS[scheme]
    assert_ran_on_kernels()


def read_before_the_layer(h, norm, layer):
    early = h.sum()
    return layer(norm(h)), h, early


def narrowed_before_the_norm(h, norm, layer):
    residual = h.half()
    return layer(norm(h)), residual


def written_afterwards(h, norm, layer):
    y = layer(norm(h))
    h[0] = 1
    return y, h


RESIDUALS = {
    "read later": (lambda h, norm, layer: (h * layer(norm(h)),), "quantize_and_keep"),
    "returned": (lambda h, norm, layer: (layer(norm(h)), h), "quantize_and_keep"),
    "written afterwards": (written_afterwards, "quantize_and_keep"),
    "narrowed": (narrowed_before_the_norm, "quantize_and_keep"),
    "read no more": (lambda h, norm, layer: (layer(norm(h)),), "quantize"),
    "read before the layer": (read_before_the_layer, None),
}


@pytest.mark.parametrize("case", RESIDUALS)
def test_residual_norm_and_quantize(case):
    rest, op = RESIDUALS[case]
    norm, layer, x = nn.RMSNorm(64), nn.Linear(64, 64), torch.randn(2, 9, 64)

    def model(x):
        return rest(x + x.flip(0), norm, layer)

    run = Rewriter(model, scheme="int8")
    for got, want in zip(run(x), model(x), strict=True):
        assert (got.dtype, got.stride()) == (want.dtype, want.stride())
        assert sqnr(got, want) > 35
    assert run.fusions == {"residual+norm+quantize" if op else "norm+quantize": 1}
    assert run.ops[0][0] == (op or "quantize")


def test_a_residual_that_ends_the_graph_goes_into_the_gemm():
    layer, x = nn.Linear(64, 64), torch.randn(20, 64)
    for after, fusions in ((lambda y: y, {"gemm+residual": 1}), (torch.relu, {})):
        run = Rewriter(lambda x, after=after: after(x + layer(x)), scheme="int8")
        assert sqnr(run(x), after(x + layer(x))) > 35
        assert run.fusions == fusions


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma", "Phi3"])
def test_decoders(family):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = getattr(transformers, f"{family}Config")(
        **sizes, head_dim=32, num_hidden_layers=2, vocab_size=99, pad_token_id=0, use_cache=False
    )
    model, ids = randomize(getattr(transformers, f"{family}Model")(config)), torch.randint(99, (1, 20))
    run = Rewriter(model, scheme="int8")
    assert sqnr(run(ids)[0], model(ids)[0]) > 35
    gemma = family == "Gemma"
    assert run.fusions["gelu+mul+quantize" if gemma else "silu+mul+quantize"] == 2
    assert run.fusions["residual+norm+quantize"] == 3
    assert [op for op, _ in run.ops].count("scaled_mm") == 8


def turned(x, first, second):
    return torch.cat((-x[..., second], x[..., first]), dim=-1)


@pytest.mark.parametrize(
    ("turn", "head_dim", "tokens", "fused"),
    [
        (rotate_half, 64, 2100, True),
        (rotate_half, 64, 1, False),
        (rotate_half, 80, 2100, False),
        (lambda x: turned(x, slice(32, None), slice(32)), 64, 2100, False),
        (lambda x: turned(x, slice(16), slice(16, None)), 64, 2100, False),
    ],
)
def test_rope_of_halves(turn, head_dim, tokens, fused):
    layer, x = nn.Linear(16, 2 * head_dim), torch.randn(1, tokens, 16)
    cos, sin = torch.randn(2, 1, 1, tokens, head_dim)

    def model(x):
        q = layer(x).view(1, tokens, 2, head_dim).transpose(1, 2)
        return q * cos + turn(q) * sin

    run = Rewriter(model, scheme="none")
    torch.testing.assert_close(run(x), model(x), check_stride=True)
    assert run.fusions == ({"rope": 1} if fused else {})


def test_the_feed_forward_layers_of_diffusers():
    from diffusers.models.attention import FeedForward
    from diffusers.models.transformers.transformer_flux2 import Flux2FeedForward, Flux2ParallelSelfAttention

    x = torch.randn(2, 9, 64)
    for model, fusion in [
        (FeedForward(64, activation_fn="geglu"), "gelu+mul+quantize"),
        (Flux2FeedForward(64), "silu+mul+quantize"),
        (Flux2ParallelSelfAttention(64, 2, 32, out_dim=64), "silu+mul+concat+quantize"),
    ]:
        run = Rewriter(model.eval(), scheme="int8")
        assert sqnr(run(x), model(x)) > 33
        assert run.fusions == {fusion: 1}


@pytest.mark.parametrize("scheme", DECIBELS)
def test_few_rows_meet_the_rounded_weights_unrounded(kernels, scheme):
    layer = nn.Linear(256, 72, bias=False).to(kernels)
    weight = compiled(layer, scheme=scheme, activations="float")(torch.eye(256, device=kernels))
    x = torch.randn(16, 256, device=kernels)
    assert sqnr(compiled(layer, scheme=scheme, dynamic=False)(x), x @ weight, -1) > (
        42 if scheme == "int8" else 80
    )
    assert qinductor.report().layers[-1].kernel.startswith("triton portable 16x")


@pytest.mark.parametrize(
    ("scheme", "activations", "counts"),
    [
        ("fp8", "dynamic", (3, 200, 64, 65)),
        ("int8", "dynamic", (200, 3)),
        ("fp8", "float", (3, 65, 64)),
        ("fp8_block", "float", (200, 3)),
    ],
)
def test_one_graph_has_a_kernel_for_few_rows_and_one_for_many(kernels, scheme, activations, counts):
    layer = nn.Linear(64, 64).to(kernels, torch.bfloat16)
    run = compiled(lambda x, gate: x + gate * layer(x), scheme=scheme, activations=activations)
    for count in counts:
        x, gate = (torch.randn(shape, device=kernels).bfloat16() for shape in ((count, 64), (1, 64)))
        torch._dynamo.mark_dynamic(x, 0)
        assert sqnr(run(x, 50 * gate) - x, 50 * gate * layer(x), -1) > DECIBELS[scheme] - 4
    report = qinductor.report()
    many, few = report.layers[0].kernel.split("; up to 64 rows ")
    assert report.graphs == 1
    assert " 16x" in few
    assert " 16x" not in many


def test_a_size_that_is_not_known_until_the_call(kernels):
    layer = nn.Linear(64, 64).to(kernels)
    run = compiled(layer, scheme="fp8")
    for count in (1, 130):
        x = torch.randn(count, 64, device=kernels)
        torch._dynamo.decorators.mark_unbacked(x, 0)
        assert sqnr(run(x), layer(x), -1) > 24
    assert qinductor.report().graphs == 1


def test_modulation_layers_on_request():
    layer, x, s = nn.Linear(64, 64), torch.randn(20, 6, 64), torch.randn(20, 1, 64)
    run = Rewriter(lambda x, s: x * layer(s), scheme="fp8", modulation=True)
    assert 28 < sqnr(run(x, s), x * layer(s)) < 40
    assert [op for op, _ in run.ops] == ["scaled_mm"]


@pytest.mark.slow
def test_generate_with_a_static_cache():
    model = randomize(tiny_llama(vocab_size=99, initializer_range=0.2)).to(DEVICE)
    prompt = torch.randint(3, 99, (1, 20), device=DEVICE)
    settings = {
        "max_new_tokens": 5,
        "min_new_tokens": 5,
        "do_sample": False,
        "cache_implementation": "static",
    }
    settings |= {"return_dict_in_generate": True, "output_logits": True}
    model.compile(backend="qinductor", options={"scheme": "int8", "min_features": 0, "strict": True})
    generated = model.generate(prompt, disable_compile=True, **settings)
    expected = model.forward(generated.sequences[:, :-1]).logits[0, 19:]
    assert sqnr(torch.cat(generated.logits), expected, -1) > 25
    assert qinductor.report().graphs == 2
    assert qinductor.report().fusions["silu+mul+quantize"] == 2


@pytest.mark.short
@pytest.mark.parametrize("rows", [3, 20])
def test_short_blocks_by_the_definitions(rows):
    layer, x = nn.Linear(200, 136), torch.randn(rows, 200)
    assert sqnr(compiled(layer, scheme="fp8_block")(x), layer(x), -1) > 24
