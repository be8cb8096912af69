"""peft's LoRAs, through diffusers' own calls: none is ever ignored, and none undoes a fusion."""

import copy

import pytest
import torch
from families import BLOCKS, block_of, generate, tiny_pipeline
from helpers import Rewriter, assert_block_agrees, assert_ran_on_kernels, compiled, sqnr
from models import flux_block, tiny_flux, tiny_llama
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, inject_adapter_in_model
from torch import nn
from torch.utils._pytree import tree_leaves

import qinductor

TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "proj_mlp", "net.0.proj", "net.2"]


def config(targets, rank=4, **more):
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=targets, init_lora_weights=False, **more)


def with_lora(block, targets=None, **more):
    """By default on every linear layer."""
    linears = [name for name, module in block.named_modules() if isinstance(module, nn.Linear)]
    return inject_adapter_in_model(config(targets or linears, **more), block).eval()


def lora_file(rank=4):
    model = tiny_flux(1, 2)
    model.add_adapter(config(TARGETS, rank))
    return {f"transformer.{name}": 2 * value for name, value in get_peft_model_state_dict(model).items()}


def without_lora(fusions):
    return {name.replace("lora+", ""): count for name, count in fusions.items()}


class Twins:
    """A pipeline under test and a float one that stays eager, to which the same things happen."""

    def __init__(self, how, tmp_path=None):
        self.ours = tiny_pipeline()
        self.reference, model = copy.deepcopy(self.ours), self.ours.transformer
        self.before = generate(self.reference)
        if how != "one line":
            qinductor.quantize_(model, min_features=0)
        if how == "load_":
            qinductor.save(model, tmp_path / "flux.safetensors")
            qinductor.load_(model.to("meta"), tmp_path / "flux.safetensors")

    def call(self, method, *args, **kwargs):
        for pipeline in (self.ours, self.reference):
            getattr(pipeline, method)(*copy.deepcopy(args), **kwargs)

    def assert_agree(self, *, changed=True):
        expected = generate(self.reference)
        assert sqnr(generate(self.ours), expected) > 38
        assert (sqnr(expected, self.before) < 32) == changed
        self.before = expected


@pytest.mark.parametrize("how", ["one line", "load_"])
def test_adding_scaling_fusing_and_removing_all_take_effect(how, tmp_path):
    twins, rewriter = Twins(how, tmp_path), Rewriter(None)
    twins.ours.transformer.compile(backend=rewriter.backend, fullgraph=True)
    twins.assert_agree(changed=False)
    twins.call("load_lora_weights", lora_file(), adapter_name="style")
    twins.assert_agree()
    kinds = {kind for name, kind in rewriter.layers.items() if "attn.to_q" in name}
    assert kinds == {"int8" if how == "one line" else "int8_tensorwise", "LoRA factor"}
    assert rewriter.fusions["lora+norm+rope"] == 4

    for strength in (0.3, 1.0, -0.4):
        twins.call("set_adapters", "style", strength)
        twins.assert_agree()
    for method in ("fuse_lora", "unfuse_lora", "fuse_lora", "unfuse_lora"):
        twins.call(method)
        twins.assert_agree(changed=False)
    twins.call("unload_lora_weights")
    twins.assert_agree()
    assert len(rewriter.graphs) == 4  # plain, one strength, any strength, fused


@pytest.mark.parametrize("how", ["one line", "quantize_"])
def test_hot_swapping_takes_effect_and_compiles_nothing(how):
    twins, rewriter = Twins(how), Rewriter(None)
    twins.call("enable_lora_hotswap", target_rank=8)
    twins.call("load_lora_weights", lora_file(), adapter_name="style")
    names = [name for name, _ in twins.ours.transformer.named_parameters()]
    twins.ours.transformer.compile(backend=rewriter.backend, fullgraph=True)
    twins.assert_agree()
    for rank in (8, 2):
        twins.call("load_lora_weights", lora_file(rank), adapter_name="style", hotswap=True)
        twins.assert_agree()
    assert len(rewriter.graphs) == 1
    assert rewriter.fusions["lora+norm+rope"] == 4
    assert [name for name, _ in twins.ours.transformer.named_parameters()] == names


@pytest.mark.short
@pytest.mark.parametrize("when", ["before compiling", "after compiling", "after a call"])
def test_a_lora_gives_the_very_output_of_a_fresh_model(when):
    model, x = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 32)).eval(), torch.randn(20, 64)
    if when == "before compiling":
        with_lora(model)
    run = compiled(model, scheme="int8")
    if when == "after a call":
        run(x)
    if when != "before compiling":
        with_lora(model)
    for change in (lambda layer: None, lambda layer: layer.merge(), lambda layer: layer.unmerge()):
        change(model[0]), change(model[2])
        assert torch.equal(run(x), compiled(copy.deepcopy(model), scheme="int8")(x))
        assert sqnr(run(x), model(x)) > 35


def test_inductor_takes_any_strength_in_one_graph(kernels):
    model, x = with_lora(nn.Sequential(nn.Linear(64, 64))).to(kernels), torch.randn(20, 64, device=kernels)
    run = compiled(model, scheme="int8")
    for strength in (0.5, 2.0, 3.0, 0.0, 1.0, -1.0):
        model[0].set_scale("default", strength)
        assert sqnr(run(x), model(x)) > 35
    assert qinductor.report().graphs == 2


@pytest.mark.parametrize("family", [name for name in BLOCKS if name not in ("Wan", "SDXL")])
def test_an_unfused_lora_keeps_every_fusion(family):
    block, args, kwargs = block_of(family, torch.float32)
    plain, adapted = Rewriter(copy.deepcopy(block), scheme="int8"), Rewriter(with_lora(block), scheme="int8")
    plain(*args, **kwargs)
    for actual, expected in zip(*(tree_leaves(f(*args, **kwargs)) for f in (adapted, block)), strict=True):
        assert sqnr(actual, expected) > 35
    assert "gemm+lora+gate+residual" in adapted.fusions
    if family != "FLUX.2 double" and family != "FLUX.1 double":  # their few text tokens are weight-only
        assert without_lora(adapted.fusions) == plain.fusions
    assert [*adapted.layers.values()].count("int8") == [*plain.layers.values()].count("int8")


def test_the_down_factors_of_one_input_are_one_gemm_and_a_layers_up_factors_another():
    block, arguments, residuals = flux_block("diffusers", "single", dtype=torch.float32)
    inject_adapter_in_model(config(TARGETS, rank=8), with_lora(block, TARGETS), "second")
    for module in block.modules():
        if hasattr(module, "lora_A"):
            module.set_adapter(["default", "second"])
    run = Rewriter(block.eval(), scheme="int8")
    assert_block_agrees(run, block, arguments, residuals, 30)
    products = run.graphs[0].gm.graph.find_nodes(op="call_function", target=torch.nn.functional.linear)
    assert [node.meta["example_value"].shape[-1] for node in products] == [192, 4 * 12, 256, 64, 64, 64]


def test_a_lora_on_one_stream_keeps_the_norms_of_both_in_the_rope():
    block, arguments, residuals = flux_block("diffusers", "double")
    run = Rewriter(with_lora(block, ["to_q", "to_k"]), scheme="int8")
    assert_block_agrees(run, block, arguments, residuals, 25)
    assert run.fusions["norm+rope"] == 2


@pytest.mark.parametrize(
    ("spelling", "kind", "scheme", "dynamic"),
    [("diffusers", "double", "fp8", True), ("comfyui", "single", "int8", False)],
)
@pytest.mark.slow
def test_adapted_blocks_run_on_the_kernels(kernels, spelling, kind, scheme, dynamic):
    block, arguments, residuals = flux_block(spelling, kind, 2, 32, text=9, image=28, device=kernels)
    run = compiled(with_lora(block), dynamic=dynamic, scheme=scheme)
    assert_block_agrees(run, block, arguments, residuals, 19 if scheme == "fp8" else 28)
    assert {"lora+norm+rope", "gemm+lora+gate+residual"} <= set(qinductor.report().fusions)
    assert_ran_on_kernels()


@pytest.mark.parametrize("variant", [{}, {"use_dora": True}, {"lora_bias": True}, {"lora_dropout": 0.5}])
@pytest.mark.parametrize("stored", [False, True])
def test_float32_adapters_of_each_kind_on_a_language_model(variant, stored):
    model, tokens = tiny_llama(attention_bias=True, mlp_bias=True).bfloat16(), torch.randint(100, (1, 20))
    model = qinductor.quantize_(model, min_features=0) if stored else model
    before = model(tokens).logits
    model = get_peft_model(model, config("all-linear", **variant)).eval()
    run = Rewriter(model, scheme="int8")
    assert sqnr(run(tokens).logits, model(tokens).logits) > 30 > 15 > sqnr(model(tokens).logits, before)
    assert [*run.layers.values()].count("int8") == 7
    assert ("lora+silu+mul+quantize" in run.fusions) == (variant.keys() <= {"lora_dropout"})


class Adapted(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.base, self.body = nn.Linear(64, 64), body
        self.lora_down, self.lora_up = nn.Linear(64, 4, bias=False), nn.Linear(4, 64, bias=False)

    def forward(self, x):
        return self.body(self.base(x), self.lora_up(self.lora_down(x)))


@pytest.mark.parametrize("narrow", ["lora_down", "lora_up"])
def test_kohyas_two_strengths_and_factors_of_two_types(narrow):
    class Mixed(Adapted):
        def forward(self, x):
            hidden = self.lora_down(x.to(self.lora_down.weight.dtype))
            term = self.lora_up(hidden.to(self.lora_up.weight.dtype))
            return self.last(nn.functional.gelu(self.base(x) + term * 0.7 * 3.0))

    model, x = Mixed(None), torch.randn(20, 64)
    model.last = nn.Linear(64, 64)
    getattr(model, narrow).bfloat16()
    run = Rewriter(model)
    assert sqnr(run(x), model(x)) > 35
    assert run.fusions == {"lora+gelu+quantize": 1}


def written_through_a_view(y, term):
    total = y + term
    total[:, :3] = 0
    return total.unflatten(-1, (2, 32)).sin()


def base_written_later(y, term):
    heads = (y + term).unflatten(-1, (2, 32))
    y.zero_()
    return heads.transpose(0, 1).sin(), y + 1


@pytest.mark.parametrize(
    "body",
    [
        written_through_a_view,
        base_written_later,
        lambda y, term: (y + term, term),
        lambda y, term: (y + term).chunk(2, -1),
        lambda y, term: (0.5 * term + y)[:, ::2].sin(),
        lambda y, term: y + term * torch.arange(64),
        lambda y, term: y[:1] + term,
        lambda y, term: torch.add(y, term, alpha=3),
        lambda y, term: torch.cat((y + term).chunk(2, -1)[::-1], -1),
    ],
)
def test_near_misses_stay_right(body):
    model, x = Adapted(body), torch.randn(20, 64)
    for actual, expected in zip(tree_leaves(Rewriter(model)(x)), tree_leaves(model(x)), strict=True):
        assert actual.stride() == expected.stride()
        assert sqnr(actual, expected) > 35


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize(("scheme", "step"), [("int8", 1 / 127), ("nvfp4", 1 / 6)])
def test_a_merge_of_a_tenth_of_a_step_moves_the_output_by_as_much(scheme, step, safe):
    model, x = nn.Sequential(nn.Linear(512, 512)), torch.randn(512, 512)
    run = Rewriter(qinductor.quantize_(model, scheme=scheme, min_features=0))
    before, size = run(x), 0.1 * step * model[0].weight.abs().max()
    layer = with_lora(model, rank=32)[0]
    layer.set_scale("default", (size / layer.get_delta_weight("default").std()).item())
    change = x @ layer.get_delta_weight("default").t()
    layer.merge(safe_merge=safe)
    assert 0.95 < ((run(x) - before) * change).sum() / change.square().sum() < 1.05


def test_a_merge_into_an_offloaded_quantized_weight_is_refused():
    twins = Twins("quantize_")
    twins.call("load_lora_weights", lora_file(), adapter_name="style")
    twins.ours.enable_sequential_cpu_offload(device="cpu")
    with pytest.raises(qinductor.QinductorError, match="merge first and offload then"):
        twins.ours.fuse_lora()


def test_the_adapters_of_a_modulation_layer_are_two_sums():
    model = get_peft_model(nn.Sequential(nn.Linear(32, 96)), config(["0"]))
    model.add_adapter("other", config(["0"], rank=2))
    model.base_model.set_adapter(["default", "other"])
    model.eval()

    def modulated(vector, x):
        shift, scale, gate = model(vector)[:, None].chunk(3, -1)
        return gate * (x * (1 + scale) + shift)

    given, run = (torch.randn(2, 32), torch.randn(2, 20, 32)), Rewriter(modulated)
    torch.testing.assert_close(run(*given), modulated(*given))
    sums = run.graphs[0].gm.graph.find_nodes(op="call_method", target="sum")
    assert [node.meta["example_value"].shape[-1] for node in sums] == [config(["0"]).r + 2, 96]


@pytest.mark.parametrize("rank", [1, 4])
def test_the_layers_before_an_adapted_modulation_layer_stay_in_float(rank):
    model = nn.Sequential(nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 64))
    inject_adapter_in_model(config(["2"], rank=rank), model).eval()
    run = Rewriter(lambda vector, x: x * model(vector)[:, None], scheme="int8")
    run(torch.randn(2, 64), torch.randn(2, 20, 64))
    assert run.layers["0"].startswith("modulation layer")
