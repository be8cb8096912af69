"""Banks of experts, in float models and in quantized ones."""

import copy
import pickle
from dataclasses import replace

import accelerate
import pytest
import torch
from helpers import SQNR, Rewriter, assert_ran_on_kernels, assert_rows_close, compiled, fusions, sqnr
from mixtures import block_of, first, gpt_oss, phi, qwen3

import qinductor
from qinductor import layouts
from qinductor.layouts.weight import QuantizedWeight
from qinductor.ops.experts import grouped_mm
from qinductor.options import ROUTER

BANKS = ("experts.gate_up_proj", "experts.down_proj")


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("implementation", ["grouped_mm", "batched_mm"])
@pytest.mark.parametrize("make", [qwen3, gpt_oss])
def test_both_products_are_quantized_and_the_router_is_not(make, implementation, stored):
    block, x = block_of(make(implementation)), torch.randn(2, 9, 64)
    expected = first(block(x))
    if stored:
        qinductor.quantize_(block, min_features=0)
        assert 30 < sqnr(first(block(x)), expected) < 100
    run = Rewriter(block, scheme="int8")
    assert 28 < sqnr(first(run(x)), expected) < 100
    assert run.layers == dict.fromkeys(BANKS, "int8") | {"gate" if make is qwen3 else "router": ROUTER}
    assert [op for op, _ in run.ops] == ["quantize", "grouped_mm"] * 2
    assert make is gpt_oss or run.fusions == {"silu+mul+quantize": 1}


def test_a_router_that_picks_by_max_stays_in_float():
    run = Rewriter(block_of(phi()), scheme="int8")
    run(torch.randn(2, 9, 64))
    assert run.layers == dict.fromkeys(BANKS, "int8") | {"router": ROUTER}


def test_tokens_are_quantized_before_they_are_sent_to_their_experts():
    run = Rewriter(block_of(qwen3()).bfloat16())
    run(torch.randn(1, 9, 64).bfloat16())
    product = run.graphs[0].gm.graph.find_nodes(op="call_function", target=grouped_mm)[0]
    assert [len(node.meta["example_value"]) for node in (product.args[0], product)] == [9, 18]


def route(scores, x, count, shift=0):
    """With guards against numbers beyond the last expert."""
    ids, order = scores.topk(2).indices.reshape(-1).sort()
    if shift:
        ids.add_(shift)
    beyond = (ids >= count).unsqueeze(-1)
    ids.clamp_(max=count - 1)
    rows = x[order // 2]
    rows.masked_fill_(beyond, 0.0)
    weighted = (rows * ids[:, None]).masked_fill(beyond, 0.0)
    return weighted[order.argsort()].view(len(x), 2, -1).sum(1)


@pytest.mark.parametrize(("count", "shift", "guards"), [(300, 0, 0), (299, 0, 3), (300, 1, 3)])
def test_guards_go_if_the_routing_cannot_reach_them(count, shift, guards):
    given, run = (torch.randn(2100, 300), torch.randn(2100, 4), count, shift), Rewriter(route)
    torch.testing.assert_close(run(*given), route(*given))
    called = {node: node.target for node in run.graphs[0].gm.graph.nodes}
    assert sum(name in ("clamp_", "masked_fill", "masked_fill_") for name in called.values()) == guards
    (keys,) = (node.args[0].meta["example_value"] for node, name in called.items() if name == "sort")
    assert keys.dtype == (torch.int64 if guards else torch.int16)


def with_gradients(ids, beyond, x):
    with torch.no_grad():
        cut = (x * 2).masked_fill(beyond, 0.0)
    return cut + x.sigmoid().masked_fill(beyond, 0.0).add_(1)


@pytest.mark.parametrize(
    "use",
    [
        lambda ids, beyond, x: ids.clamp(max=7).masked_fill(ids >= 8, 0),
        lambda ids, beyond, x: (x.detach().T.contiguous().T * 2).masked_fill(beyond, 0.0).view(-1),
        lambda ids, beyond, x: torch.ge(ids, 8, out=(out := ids >= 0)) | out,
        lambda ids, beyond, x: torch.sort(ids, out=(ids.clone(), ids.clone()))[0],
        with_gradients,
    ],
)
def test_a_guard_stays_if_the_program_could_tell(use):
    def model(scores, x):
        ids = scores.topk(2).indices.reshape(-1)
        return use(ids, (ids >= 8)[:, None], x)

    scores, x = torch.randn(2100, 8), torch.randn(4200, 4, requires_grad=True)
    with torch.enable_grad():
        results = [run(scores, x) for run in (Rewriter(model), model)]
        gradients = [torch.autograd.grad(y.sum(), x) if y.requires_grad else () for y in results]
    torch.testing.assert_close(*zip(results, gradients, strict=True))


def test_a_change_to_a_float_bank_reaches_the_next_call_and_new_lengths_compile_once():
    block = block_of(qwen3())
    run = compiled(block, dynamic=True)
    for tokens in (9, 30):
        x = torch.randn(1, tokens, 64)
        block.experts.down_proj.data[1:] *= -1
        assert sqnr(run(x), block(x)) > 28
    assert qinductor.report().graphs == 1


@pytest.mark.parametrize(
    ("scheme", "implementation", "tokens"),
    [("int8", "grouped_mm", 200), ("fp8_block", "batched_mm", 1), ("asym_w4a8_int8", "grouped_mm", 3)],
)
def test_the_kernel_runs_a_block(kernels, scheme, implementation, tokens):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128} if scheme == "fp8_block" else {}
    block = block_of(qwen3(implementation, **sizes)).to(kernels)
    qinductor.quantize_(block, scheme=scheme, min_features=0)
    x = torch.randn(1, tokens, block.experts.hidden_dim, device=kernels)
    assert sqnr(compiled(block, check_kernels=True)(x), block(x)) > 22
    assert_ran_on_kernels()
    assert fusions() == {"silu+mul+quantize": 1}


@pytest.mark.parametrize("scheme", ["int8", "fp8"])
def test_each_kernel_takes_empty_ragged_and_unfinished_groups(kernels, gemm_kernels, scheme):
    layout = replace(layouts.named(scheme), rotation=1)
    x, w = (QuantizedWeight.of(torch.randn(rows, 80), layout, kernels).parts for rows in (50, 6 * 40))
    rows, ends = torch.randint(50, (500,)), torch.tensor([0, 1, 300, 300, 440, 490], dtype=torch.int32)

    def multiply(site, x, w, x_scales, w_scales, rows, ends):
        rest = rows, ends, None, x_scales, w_scales, None, None, None
        return grouped_mm(x, w, 6, torch.bfloat16, True, site, "", *rest)[:490]

    arguments = x["codes"], w["codes"], x["scales"][:, None], w["scales"], rows.to(kernels), ends.to(kernels)
    for actual in gemm_kernels.compile(multiply)(*arguments):
        assert_rows_close(actual, multiply(0, *arguments), SQNR["int8"])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_block_replays_in_a_cuda_graph(tokens):
    block = qinductor.quantize_(block_of(qwen3()).to("cuda", torch.bfloat16), min_features=0)
    run = compiled(block, mode="reduce-overhead")
    for x in torch.randn(4, 1, tokens, 64, device="cuda").bfloat16():
        assert sqnr(run(x), block(x)) > 25
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("make", [qwen3, gpt_oss])
def test_a_quantized_bank_is_written_saved_pickled_and_offloaded(make, tmp_path):
    plain, tokens = make(), torch.randint(50, (1, 7))
    model = qinductor.quantize_(copy.deepcopy(plain), min_features=0)
    expected = model(tokens).logits
    assert sum(x.nbytes for x in block_of(model).state_dict().values()) < 0.4 * sum(
        x.nbytes for x in block_of(plain).parameters()
    )
    qinductor.quantize_(twin := make(), min_features=0).load_state_dict(plain.state_dict())
    with pytest.warns(qinductor.QinductorWarning, match="ComfyUI will not load"):
        qinductor.save(model, tmp_path / "m.safetensors")
    for other in (
        twin,
        qinductor.load_(make(), tmp_path / "m.safetensors"),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(other(tokens).logits, expected)
    assert torch.equal(accelerate.cpu_offload(twin, "cpu")(tokens).logits, expected)
    for each in (plain, model):
        block_of(each).experts.down_proj[1:].mul_(-2)
    assert sqnr(model(tokens).logits, expected) < 15 < 25 < sqnr(model(tokens).logits, plain(tokens).logits)
