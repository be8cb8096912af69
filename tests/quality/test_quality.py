"""``compare`` and ``plan``, against what the backend then does."""

import copy
import json

import pytest
import torch
import transformers
from helpers import Rewriter, sqnr
from mixtures import qwen3
from models import tiny_flux, tiny_flux_inputs
from silence import compiled_without_inductor  # noqa: F401
from torch import nn

import qinductor
from qinductor import QinductorWarning, cli
from qinductor.quality import probe

pytestmark = pytest.mark.usefixtures("compiled_without_inductor")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 128), nn.Linear(128, 64)

    def forward(self, x):
        return x.add_(self.down(self.up(x).tanh()))


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        x = x.clone()
        for block in self.blocks:
            x = block(x)
        return x


def llama(**sizes):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    } | sizes
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**sizes, vocab_size=99, initializer_range=0.1)
    ).eval()


def flux_call(model):
    torch.manual_seed(1)
    return model(**tiny_flux_inputs(40))[0]


TOKENS = torch.randint(50, (2, 2, 40), generator=torch.Generator().manual_seed(0))
MODELS = {
    "llama": (llama, lambda model: model(TOKENS[0], use_cache=False).logits),
    "flux": (lambda: tiny_flux(1, 1), flux_call),
    "mixture": (lambda: qwen3(num_experts_per_tok=5), lambda model: model(TOKENS[0], use_cache=False).logits),
}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"scheme": "nvfp4"}),
        ("llama", {"attention": "fp8"}),
        ("flux", {"scheme": "fp8"}),
        ("mixture", {}),
    ],
)
def test_compare_tells_what_compiling_gives_and_changes_nothing(name, options):
    make, call = MODELS[name]
    model = make()
    before, expected = copy.deepcopy(model.state_dict()), call(model)
    result = qinductor.compare(model, lambda: call(model), min_features=0, **options)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not qinductor.report().layers
    run = Rewriter(model, **options)
    assert result.sqnr == pytest.approx(sqnr(call(run), expected), abs=1.5)
    quantized = {layer.name for layer, _ in run.graphs[0].context.layers if layer.scheme}
    assert {layer.name for layer in result.layers if layer.kind != "attention"} == quantized
    assert sum(layer.kind == "attention" for layer in result.layers) == 2 * ("attention" in options)
    assert probe.decibels(sum(10 ** (-layer.sqnr / 10) for layer in result.layers)) == pytest.approx(
        result.sqnr, abs=2
    )


@pytest.mark.parametrize(("depth", "dtype"), [(3, torch.float32), (25, torch.bfloat16)], ids=str)
def test_a_layer_whose_error_grows_later_is_ranked_first_and_kept_in_float(depth, dtype):
    """Its own output is as exact as any: the next layer takes the difference of two large halves."""
    model, x = Stack(depth), torch.randn(32, 64).to(dtype)
    block = model.blocks[1]
    block.up = nn.Sequential(nn.Linear(64, 256), Difference())
    block.up[0].weight[128:] += (common := 30 * torch.randn(128, 64) / 8)
    block.up[0].weight[:128] += common
    model.to(dtype)
    result = qinductor.compare(model, lambda: model(x), min_features=0)
    worst, second = result.layers[:2]
    assert (worst.name, len(result.layers)) == ("blocks.1.up.0", 2 * depth)
    assert worst.sqnr < second.sqnr - 10
    assert worst.own_sqnr > min(layer.own_sqnr for layer in result.layers[1:]) - 3
    plan = qinductor.plan(model, lambda: model(x), sqnr=22)
    assert [name for name, scheme in plan.layers.items() if scheme == "none"] == [worst.name]


class Difference(nn.Module):
    def forward(self, x):
        return torch.sub(*x.chunk(2, -1))


def test_a_comparison_prints_and_gives_json_and_a_plot(tmp_path, capsys):
    model = llama()
    result = qinductor.compare(
        model, lambda: model.generate(TOKENS[0], max_new_tokens=3, min_new_tokens=3), min_features=0
    )
    assert "measuring" in capsys.readouterr().err
    assert str(result).splitlines()[4].startswith(result.layers[0].name)
    assert json.loads(result.to_json())["layers"][0]["sqnr"] == result.layers[0].sqnr
    result.plot(tmp_path / "errors.svg")
    assert result.layers[0].name in (tmp_path / "errors.svg").read_text()


def test_run_may_use_another_method_and_must_use_the_model():
    model, x = Stack(), torch.randn(32, 64)
    assert len(qinductor.compare(model, lambda: model.blocks[0](x.clone()), min_features=0).layers) == 2
    with pytest.raises(ValueError, match="did not use the model"):
        qinductor.compare(model, lambda: None)
    with pytest.raises(ValueError, match="no option 'conv'"):
        qinductor.compare(model, lambda: model(x), conv=True)
    with pytest.warns(QinductorWarning, match="no layer is quantized"):
        assert qinductor.compare(model, lambda: model(x)).to_dict() == {"sqnr": None, "layers": []}


def test_generate_has_its_encoder_measured_and_its_decoder_is_no_modulation():
    sizes = {"d_model": 64, "d_ff": 64, "d_kv": 16, "num_layers": 2, "num_heads": 2, "vocab_size": 50}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))
    result = qinductor.compare(
        model.eval(), lambda: model.generate(TOKENS[0], max_new_tokens=2), min_features=0
    )
    linears = {name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    assert {layer.name for layer in result.layers} == linears - {"lm_head"}


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = nn.Linear(64, 64), nn.BatchNorm1d(64)

    def forward(self, x, generator):
        return self.norm(nn.functional.linear(x, self.layer.weight)) + torch.randn(64, generator=generator)


def test_state_is_kept_out_of_the_figures_or_refused():
    model, x, generator = Noisy(), torch.randn(32, 64), torch.Generator()
    result = qinductor.compare(model, lambda: model(x, generator), min_features=0)
    assert (35 < result.sqnr < 55, len(result.layers), model.norm.num_batches_tracked) == (True, 1, 0)
    with pytest.raises(ValueError, match="gives other results"):
        qinductor.compare(model, lambda: model.forward(x, generator), min_features=0)
    model.is_cache_enabled = True
    with pytest.raises(ValueError, match="disable_cache"):
        qinductor.compare(model, lambda: model(x, generator))
    stack = qinductor.quantize_(Stack(), min_features=0, skip="*.up")
    with pytest.warns(QinductorWarning, match="3 layers are quantized already"):
        qinductor.compare(stack, lambda: stack(x), min_features=0)


def test_a_plan_from_a_few_tokens_holds_for_many():
    layer, x = nn.Linear(256, 256, bias=False), torch.randn(64, 256)
    plan = qinductor.plan(layer, lambda: layer(x[:8]), bits=9)
    assert sqnr(Rewriter(layer, plan=plan)(x), layer(x)) == pytest.approx(plan.sqnr, abs=0.5)


@pytest.mark.parametrize("budget", [15, 22, 30])
def test_a_plan_meets_its_error_on_other_inputs_and_no_more(budget):
    model = llama()
    plan = qinductor.plan(model, lambda: model(TOKENS[0]), sqnr=budget)
    actual = Rewriter(model, plan=plan)(TOKENS[1], use_cache=False).logits
    assert budget - 1 < sqnr(actual, model(TOKENS[1]).logits) < budget + 2.5


def test_a_plan_meets_its_size():
    model = llama()
    plans = [qinductor.plan(model, lambda: model(TOKENS[0]), bits=bits) for bits in (5.2, 7)]
    assert 4.9 < plans[0].bits <= 5.2 < 6.7 < plans[1].bits <= 7
    assert plans[0].sqnr < plans[1].sqnr - 5
    layers = qinductor.quantize_(model, plan=plans[1]).model.layers
    held = sum(x.nbytes for x in (*layers.buffers(), *(x for x in layers.parameters() if x.dim() > 1)))
    assert 8 * held / (2 * (4 * 64 * 64 + 3 * 64 * 128)) == pytest.approx(plans[1].bits)
    for budget, error in (
        ({"bits": 4}, r"smallest has 5\.04"),
        ({}, "one number"),
        ({"bits": 5, "sqnr": 9}, "one number"),
    ):
        with pytest.raises(ValueError, match=error):
            qinductor.plan(other := llama(), lambda: other(TOKENS[0]), **budget)


SCHEMES = ["none", "int8", "w6a8_int8", "asym_w4a8_int8"]
BY_BLOCK = {
    f"blocks.{n}.{layer}": SCHEMES[n >> shift & 3]
    for n in range(11)
    for layer, shift in (("up", 0), ("down", 2))
}


@pytest.mark.parametrize("is_stored", [False, True])
def test_blocks_that_share_their_code_each_follow_the_plan_past_the_recompile_limit(is_stored, tmp_path):
    model, x = Stack(12), torch.randn(32, 64)
    qinductor.Plan(BY_BLOCK).save(file := tmp_path / "plan.json")
    stored = qinductor.quantize_(copy.deepcopy(model), plan=file)
    expected = stored(x)
    model, options = (stored, {"min_features": 0}) if is_stored else (model, {"plan": str(file)})
    for block in model.blocks:
        block.compile(backend="qinductor", options=options | {"activations": "float"})
    assert sqnr(model(x), expected) > 90
    assert qinductor.report().graphs == 11


def test_from_pretrained_and_convert_follow_a_plan(tmp_path):
    llama().save_pretrained(tmp_path / "float")
    plan = qinductor.Plan(
        {"layers.0.mlp": "asym_w4a8_int8", "layers.0.mlp.up_proj": "none", "*.q_proj": "int8"}
    )
    expected = {"layers.0.mlp.gate_proj": "asym", "layers.0.mlp.down_proj": "asym"}
    expected |= {f"layers.{n}.self_attn.q_proj": "int8" for n in (0, 1)}

    def layouts_in(path):
        weights = qinductor.read_checkpoint(path).items()
        return {
            name.removeprefix("model.")[:-7]: x.layout.name[:4]
            for name, x in weights
            if not torch.is_tensor(x)
        }

    config = qinductor.QinductorConfig(plan=plan)
    transformers.LlamaModel.from_pretrained(tmp_path / "float", quantization_config=config).save_pretrained(
        tmp_path / "a"
    )
    transformers.LlamaModel.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    plan.save(file := tmp_path / "plan.json")
    assert not cli.main(
        ["convert", str(tmp_path / "float"), str(tmp_path / "c.safetensors"), "--plan", str(file)]
    )
    assert layouts_in(tmp_path / "b") == layouts_in(tmp_path / "c.safetensors") == expected


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "not JSON"),
        ("[]", "must be a plan"),
        ("{}", 'needs "layers"'),
        ('{"layers": {"a": "int9"}}', "int9"),
        ('{"version": 2}', "version 2"),
        ('{"layers": {"a": "int8"}, "bits": "many"}', "must be numbers"),
    ],
)
def test_a_bad_plan_is_named(text, cause, tmp_path):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        qinductor.quantize_(Stack(), plan=tmp_path / "plan.json")


@pytest.mark.parametrize("scheme", ["int8", "none"])
def test_an_entry_for_another_model_warns(scheme):
    plan = {"layers": {"blocks.0": "int8", "blocks.7.up": scheme}}
    with pytest.warns(QinductorWarning, match=r"'blocks.7.up' in the plan matches no layer"):
        qinductor.quantize_(Stack(), plan=plan)
    with pytest.warns(QinductorWarning, match=r"'blocks.7.up' in the plan matches no layer"):
        torch.compile(Stack(), backend="qinductor", options={"plan": plan})(torch.randn(32, 64))
