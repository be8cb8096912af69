"""Which layers and steps the passes take, and that they leave a near miss alone and right."""

import pytest
import torch
import torch.nn.functional as F
from helpers import Rewriter, cloned, compiled, fusions, sqnr
from models import tiny_llama
from torch import nn
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from qinductor.ops import fused

pytestmark = pytest.mark.short


class Model(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(64, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 20)
        self.wide = nn.Linear(128, 64)
        self.w = nn.Parameter(torch.randn(64, 64) / 8)
        self.v = nn.Parameter(torch.rand(64) + 0.5)
        self.register_buffer("held", torch.randn(64, 64) / 8)
        self.register_buffer("mask", torch.rand(64, 64) > 0.5)
        self.function = forward

    def forward(self, *args):
        return self.function(self, *args)


def rewritten(forward, *args, **options):
    """Rewrites a model, and checks its outputs, their strides and its writes against eager's."""
    model = Model(forward)
    args = args or (torch.randn(2, 6, 64), torch.randn(2, 1, 64))
    state, ours, theirs = cloned(model.state_dict()), cloned(args), cloned(args)
    run = Rewriter(model, scheme="int8", **options)
    actual = run(*ours)
    model.load_state_dict(state)
    for got, want in zip(tree_leaves((actual, ours)), tree_leaves((model(*theirs), theirs)), strict=True):
        assert (got.dtype, got.stride()) == (want.dtype, want.stride())
        assert sqnr(got, want) > 30
    return run


LINEARS = {
    "F.linear": (lambda m, x, s: F.linear(input=x, weight=m.w, bias=m.v), "w"),
    "x @ w.T": (lambda m, x, s: x @ m.w.T, "w"),
    "x @ w": (lambda m, x, s: x @ m.w, "w"),
    "matmul": (lambda m, x, s: torch.matmul(x, m.w.transpose(0, 1).contiguous()), "w"),
    "mm": (lambda m, x, s: x[0].mm(m.w.t()), "w"),
    "addmm": (lambda m, x, s: torch.addmm(m.v, x.view(-1, 64), m.w), "w"),
    "addmm with a full bias": (lambda m, x, s: torch.addmm(x[1], x[0], m.w.T), "w"),
    "cast weight": (lambda m, x, s: F.linear(x.half(), m.a.weight.half(), m.a.bias.half()), "a"),
    "buffer": (lambda m, x, s: F.linear(x, m.held), "held"),
    "vector": (lambda m, x, s: m.c(x[0, 0]), "c"),
    "used twice": (lambda m, x, s: m.a(m.a(x)), "a"),
    "used in float too": (lambda m, x, s: m.b(x) + m.b.weight[0], "b"),
}


@pytest.mark.parametrize("spelling", LINEARS)
def test_linear_spellings(spelling):
    forward, name = LINEARS[spelling]
    assert rewritten(forward).layers == {name: "int8"}


def write_then_use(m, x, s):
    m.held.mul_(2)
    return F.linear(x, m.held)


def write_to_a_copy(m, x, s):
    w = m.w.clone()
    w[:32] = 0
    return F.linear(x, w)


def reshaped_in_place(m, x, s):
    y = x * 2
    y += s
    z = m.a(y)
    y.transpose_(0, 1)
    return z, y


def in_cond(m, x, s):
    return torch.cond(x.sum() > 0, lambda x: m.b(x), lambda x: -m.b(x), (x,))


NOT_LINEARS = {
    "computed": (lambda m, x, s: F.linear(x, m.w * 2), "computed"),
    "pruned": (lambda m, x, s: F.linear(x, m.w * m.mask), "computed"),
    "sliced": (lambda m, x, s: F.linear(x, m.w[:32]), "computed"),
    "an activation": (lambda m, x, s: F.linear(x, x[0]), "computed"),
    "written": (write_then_use, "may write"),
    "written copy": (write_to_a_copy, "may write"),
    "reshaped in place": (reshaped_in_place, "changed in place"),
    "modulation of pixels": (lambda m, x, s: x.mT[..., None] + m.a(s).mT[..., None], "modulation layer"),
    "scaled addmm": (lambda m, x, s: torch.addmm(m.v, x[0], m.w, alpha=2), "used by addmm"),
    "einsum": (lambda m, x, s: torch.einsum("bsk,nk->bsn", x, m.w), "used by einsum"),
    "weight on the left": (lambda m, x, s: m.w @ x.mT, "used by matmul"),
    "in torch.cond": (in_cond, "used by cond"),
    "modulation": (lambda m, x, s: x * m.a(s).chunk(1, -1)[0], "modulation layer"),
}


@pytest.mark.parametrize("case", NOT_LINEARS)
def test_a_layer_that_stays_in_float_has_a_reason(case):
    forward, reason = NOT_LINEARS[case]
    (given,) = rewritten(forward).layers.values()
    assert reason in given


INDEX = torch.arange(12) % 2
GATHERS = {
    "index_select": lambda t: t.index_select(0, INDEX),
    "indexing": lambda t: t[INDEX],
    "gather": lambda t: t.gather(0, INDEX[:, None].expand(-1, 64)),
    "embedding": lambda t: F.embedding(INDEX, t),
    "repeat_interleave": lambda t: t.repeat_interleave(6, 0),
    "by frames": lambda t: t[None].repeat_interleave(6, 1)[0],
    "where": lambda t: torch.where(INDEX[:, None] > 0, t[:1], t[1:]),
    "expand": lambda t: t[:, None].expand(-1, 6, -1).flatten(0, 1),
}


@pytest.mark.parametrize("gather", GATHERS)
def test_a_modulation_layer_whose_rows_are_gathered_stays_in_float(gather):
    def forward(m, x, s):
        scale = GATHERS[gather](m.a(F.silu(s[:, 0])))
        return m.b(norm(x.view(1, 12, 64)) * (1 + scale))

    layers = rewritten(forward).layers
    assert (layers["a"].partition(":")[0], layers["b"]) == ("modulation layer", "int8")
    assert set(rewritten(forward, modulation=True).layers.values()) == {"int8"}


GATHERED_TOKENS = {
    "put in order": lambda m, x, s: m.a(x.view(12, 64))[torch.arange(12).flip(0)] + x.view(12, 64),
    "doubled": lambda m, x, s: m.a(x[:, :3]).repeat_interleave(2, 1) + x,
    "shared keys": lambda m, x, s: m.a(x[:, :2]).repeat_interleave(3, 1) @ x.mT,
    "shared keys, turned": lambda m, x, s: rope(m.a(x[:, :2]).repeat_interleave(3, 1), s),
    "sent to experts": lambda m, x, s: m.b(m.a(x[0])[INDEX]) + x.view(12, 64),
    "masked": lambda m, x, s: torch.where(x > 0, m.a(x), 0) + x,
}


@pytest.mark.parametrize("case", GATHERED_TOKENS)
def test_a_layer_whose_tokens_are_gathered_is_quantized(case):
    assert set(rewritten(GATHERED_TOKENS[case]).layers.values()) == {"int8"}


def test_the_gathered_modulation_of_h3():
    from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3TransformerBlock

    block = MiniMaxH3TransformerBlock(64, 2, 32, 64, 32, 1e-5, 1e-5)
    given = torch.randn(1, 20, 64), torch.randn(2, 32), torch.randint(6, (20,)), None
    run = Rewriter(block)
    assert sqnr(run(*given), block(*given)) > 35
    assert [name for name, scheme in run.layers.items() if scheme != "int8"] == ["adaln_proj.linear"]


def test_products_of_activations_are_no_layers():
    assert rewritten(lambda m, x, s: x[0] @ x[1].T).layers == {}


def test_forward_mode_derivatives_keep_layers_in_float():
    def tangent(m, x, s):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(
                m.a(forward_ad.make_dual(x, x)) + forward_ad.make_dual(x, x)
            ).tangent

    assert "gradients" in rewritten(tangent).layers["a"]


def test_a_float_that_changes_between_calls_is_not_compiled_in():
    model = Model(lambda m, x, k: m.a(x * (m.v + k) + m.v))
    run = Rewriter(model, dynamic=True)
    for k in (0.3, 0.7, 2.5):
        x = torch.randn(3, 64)
        assert sqnr(run(x, k), model(x, k)) > 30
    assert len(run.graphs) == 1


def test_float64_stays():
    run = Rewriter(nn.Linear(8, 8).double())
    run(torch.randn(2, 8).double())
    assert list(run.layers.values()) == ["an operand is torch.float64"]


def test_skip_min_features_and_lora_factors():
    names = ["proj", "lm_head", "lora_A", "lora_down"]
    block = nn.Sequential()
    for name in names:
        block.add_module(name, nn.Linear(32, 32))
    model, x = nn.Sequential(block, nn.Linear(32, 8)), torch.randn(2, 32)

    def quantized(module=model, **options):
        run = Rewriter(module, **options)
        run(x)
        return [name for name, scheme in run.layers.items() if scheme == "int8"]

    assert quantized() == ["0.proj", "1"]
    assert quantized(min_features=32) == ["0.proj"]
    assert quantized(skip=[]) == ["0.proj", "0.lm_head", "1"]
    assert quantized(skip="0") == ["1"]
    assert quantized(skip=["*.proj", "1"]) == ["0.lm_head"]
    assert quantized(block, skip=["*.proj"]) == ["lm_head"]
    assert quantized(scheme="none") == []


def test_all_of_gpt2s_projections():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        n_embd=32, n_head=2, n_layer=12, vocab_size=99, bos_token_id=0, eos_token_id=0, use_cache=False
    )
    model, ids = GPT2LMHeadModel(config).eval(), torch.randint(99, (1, 9))
    run = Rewriter(model)
    assert sqnr(run(ids).logits, model(ids).logits) > 30
    assert list(run.layers.values()) == ["int8"] * 48 + ["matches '*.lm_head' in skip"]
    assert "transformer.h.11.mlp.c_proj" in run.layers


def test_a_tied_head_keeps_its_name_under_a_decorated_forward():
    model = tiny_llama(vocab_size=99, tie_word_embeddings=True, use_cache=False)
    run = Rewriter(model, skip="lm_head")
    run(torch.randint(99, (1, 9)))
    assert run.layers["lm_head"] == "matches 'lm_head' in skip"
    assert run.fusions["norm+quantize"] == 2


def between_writes(m, x, s):
    first = m.a(x)
    x.mul_(-2)
    return first + m.b(x)


def written_output(m, x, s):
    a, b = m.a(x), m.b(x)
    a.view(-1)[:40] = 0
    return a + b


SHARING = {
    "with and without bias": (lambda m, x, s: m.a(x) * m.b(x), 1, 1),
    "returned": (lambda m, x, s: (m.a(x), m.b(x.contiguous())), 1, 1),
    "viewed flat": (lambda m, x, s: m.a(x).view(-1) * m.b(x).view(-1), 1, 1),
    "written": (written_output, 1, 1),
    "unaligned width": (lambda m, x, s: (m.c(x), m.a(x), m.b(x)), 1, 2),
    "bias from the first": (lambda m, x, s: F.linear(x, m.w, m.a(x)[0, 0]), 1, 2),
    "a write in between": (between_writes, 2, 2),
}


@pytest.mark.parametrize("case", SHARING)
def test_layers_on_one_input(case):
    forward, quantizes, gemms = SHARING[case]
    ops = [op for op, _ in rewritten(forward, torch.randn(2, 9, 64), torch.randn(2, 1, 64)).ops]
    assert (ops.count("quantize"), ops.count("scaled_mm")) == (quantizes, gemms)


def norm(x):
    return F.layer_norm(x, x.shape[-1:])


def rope(x, table, dim=-1, sign=-1):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    turned = torch.stack([-odd, even] if sign < 0 else [odd, -even], dim).flatten(-2)
    return x * table.cos() + turned * table.sin()


def also_returned(m, x, s):
    h = norm(x) * (1 + s) + s
    return m.a(h), h


def norm_returned(m, x, s):
    h = norm(x)
    return m.a(h * (1 + s) + s), h


def operand_written_meanwhile(m, x, s):
    h = norm(x) * (1 + s) + s
    s.zero_().add_(3)
    return m.a(h)


def intermediate_written(m, x, s):
    h = norm(x)
    h[:, 0] = 1
    return m.a(h)


def product_returned(m, x, s):
    y = m.a(x)
    return x + s * y, y


def residual_in_place(m, x, s):
    view = x[0]
    x += m.a(x) * s
    return view * 2


def temporary_in_place(m, x, s):
    h = x * 2
    early = h.sum()
    h += s * m.a(x)
    return h.view(-1), early


def viewed_temporary_in_place(m, x, s):
    h = x * 2
    view = h[0]
    h += s * m.a(x)
    return view + 1


def by_hand(x, dim=-1):
    return x * torch.rsqrt(x.pow(2).mean(dim, keepdim=True) + 1e-5)


def in_autocast(function, enabled=False):
    def forward(m, x, s):
        h = by_hand(x)
        with torch.autocast("cpu", enabled=enabled):
            return function(h, s)

    return forward


def plain_rope(x, s):
    return x * s + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * s


def norm_after_layer_returned(m, x, s):
    h = by_hand(m.a(x))
    return x + s * h, h


FUSIONS = {
    "affine norm": (lambda m, x, s: m.a(F.layer_norm(x, (64,), m.v, m.a.bias)), "norm+quantize"),
    "rms_norm": (lambda m, x, s: m.a(F.rms_norm(x * 1e-4, (64,))), "norm+quantize"),
    "rms_norm by hand": (lambda m, x, s: m.a(m.v * by_hand(x)), "norm+quantize"),
    "norm over two dims": (lambda m, x, s: m.a(F.layer_norm(x, (6, 64))), None),
    "norm over tokens": (lambda m, x, s: m.a(by_hand(x, 1)), None),
    "modulate": (lambda m, x, s: m.a(s + (s + 1) * norm(x)), "norm+modulate+quantize"),
    "modulate by two": (lambda m, x, s: m.a(norm(x) * (2 + s) + s), None),
    "modulate with alpha": (lambda m, x, s: m.a(torch.add(norm(x) * (1 + s), s, alpha=3)), None),
    "modulate by rows": (lambda m, x, s: m.a(norm(x) * (1 + x[..., :1]) + s), None),
    "modulate that broadcasts": (lambda m, x, s: m.a(norm(s) * (1 + x) + s), None),
    "also returned": (also_returned, None),
    "norm returned": (norm_returned, "modulate+quantize"),
    "operand written meanwhile": (operand_written_meanwhile, None),
    "intermediate written": (intermediate_written, None),
    "gelu, dropout off": (lambda m, x, s: m.a(F.dropout(F.gelu(x), 0.5, False)), "gelu+quantize"),
    "gelu, then an integer cast": (lambda m, x, s: m.a(F.gelu(9 * x).int().float()), None),
    "concat": (lambda m, x, s: m.wide(torch.cat([F.gelu(x), x], -1)), "gelu+concat+quantize"),
    "concat of norms": (lambda m, x, s: m.wide(torch.cat([norm(x), x], 2)), "concat+quantize"),
    "unlike streams": (lambda m, x, s: m.a(torch.cat([norm(x), F.gelu(s)], 1)), None),
    "gate": (lambda m, x, s: torch.addcmul(x, m.a(x), s), "gemm+gate+residual"),
    "gate by rows": (lambda m, x, s: x + x[..., :1] * m.a(x), None),
    "gate that broadcasts": (lambda m, x, s: m.a(x[0]) * s + x, None),
    "product as its own gate": (lambda m, x, s: (lambda y: x + y * y)(m.a(x)), None),
    "product returned": (product_returned, None),
    "transposed residual": (lambda m, x, s: x.mT.contiguous().mT + s * m.a(x), "gemm+gate+residual"),
    "residual in place": (residual_in_place, "gemm+gate+residual"),
    "temporary in place": (temporary_in_place, "gemm+gate+residual"),
    "viewed temporary in place": (viewed_temporary_in_place, "gemm+gate+residual"),
    "sigmoid gate": (lambda m, x, s: m.a(x * x.flip(0).sigmoid()), "gate+quantize"),
    "sigmoid of a product": (lambda m, x, s: m.a(x * (1.702 * x).sigmoid()), None),
    "norm after a layer": (lambda m, x, s: x + s.tanh() * by_hand(m.a(x)), "norm+gate+residual"),
    "norm after a layer, no gate": (lambda m, x, s: norm(m.a(x)) + x, "norm+residual"),
    "norm after a layer, returned": (norm_after_layer_returned, None),
    "norm after no layer": (lambda m, x, s: x + s * by_hand(x.cos()), None),
    "rope without autocast": (in_autocast(plain_rope), "norm+rope"),
    "rope under autocast": (in_autocast(plain_rope, enabled=True), "norm+rope"),
    "rope beside a product under autocast": (
        in_autocast(lambda h, s: (plain_rope(h, s), s @ s.mT), True),
        None,
    ),
    "rope": (lambda m, x, s: rope(by_hand(x), s), "norm+rope"),
    "rope, transposed": (lambda m, x, s: rope(by_hand(x.transpose(0, 1)), s[0]), "norm+rope"),
    "rope without a norm": (lambda m, x, s: rope(x, s), None),
    "rope backwards": (lambda m, x, s: rope(by_hand(x), s, sign=1), None),
    "rope in halves": (lambda m, x, s: rope(by_hand(x), s, dim=-2), None),
}


@pytest.mark.parametrize("case", FUSIONS)
def test_fusions_and_near_misses(case):
    forward, fusion = FUSIONS[case]
    run = rewritten(forward)
    assert run.fusions == ({fusion: 1} if fusion else {})
    assert set(run.layers.values()) <= {"int8"}


@pytest.mark.parametrize("returned", [False, True])
def test_prologues_that_alone_read_a_norm_each_compute_it(returned):
    def forward(m, x, s):
        h = norm(x)
        return m.a(h * (1 + s) + s), m.b(h * (1 + s.cos()) + s), h if returned else x

    assert rewritten(forward).fusions == {"modulate+quantize" if returned else "norm+modulate+quantize": 2}


@pytest.mark.parametrize(("layer", "stored"), [(torch.half, torch.half), (torch.float, torch.float)])
def test_a_float32_residual_is_stored_as_its_cast_if_that_holds_the_layers_output(layer, stored):
    linear = nn.Linear(64, 64).to(layer)
    run = Rewriter(lambda x, gate: (x.float() + linear(x) * gate).half())
    x, gate = torch.randn(20, 64).to(layer), torch.randn(64)
    assert sqnr(run(x, gate), (x + linear(x) * gate).half()) > 35
    (gemm,) = run.graphs[0].gm.graph.find_nodes(op="call_function", target=fused.scaled_mm)
    assert (run.fusions, gemm.meta["example_value"].dtype) == ({"gemm+gate+residual": 1}, stored)


def test_a_norm_after_a_layer_joins_the_next_layers_prologue():
    def forward(m, x, s):
        x = x + s * by_hand(m.a(x))
        return m.b(norm(x)), x

    run = rewritten(forward, torch.randn(2, 9, 64), torch.randn(2, 1, 64))
    assert run.fusions == {"norm+gate+residual+quantize": 1}
    assert "layer_norm(keep(gate_residual(rms_norm(" in run.ops[2][1]


def test_a_gate_for_each_head_joins_the_pass_that_quantizes(kernels):
    layer = nn.Linear(64, 32, device=kernels)

    def gated(x, logits):
        return layer((x.unflatten(2, (4, -1)) * (2 * logits.sigmoid()).unsqueeze(-1)).flatten(2, 3))

    given = torch.randn(2, 9, 64, device=kernels), torch.randn(2, 9, 4, device=kernels)
    assert sqnr(compiled(gated, scheme="int8")(*given), gated(*given), -1) > 33
    assert fusions() == {"mul+quantize": 1}
