"""``quantize_``, and what a module that holds a quantized weight can still do."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from families import block_of
from helpers import DEVICE, Rewriter, compiled, schemes, sqnr
from models import tiny_flux, tiny_flux_inputs
from safetensors.torch import save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from vectors import Stack

import qinductor
from qinductor import QinductorWarning


def quantized(scheme="int8", dims=(256, 64, 32), **options):
    return qinductor.quantize_(Stack(dims), scheme=scheme, min_features=0, **options)


def layouts_of(model):
    return {
        name: module.stored_weight.layout.name
        for name, module in model.named_modules()
        if hasattr(module, "stored_weight")
    }


def test_only_the_wanted_linear_layers_change_and_they_keep_their_identity():
    model = nn.ModuleDict(
        {name: nn.Linear(64, 64) for name in ("plain", "lm_head", "lora_A", "tied", "twin")}
    )
    model.update({"narrow": nn.Linear(64, 8), "table": nn.Embedding(64, 64), "conv": nn.Conv1d(64, 64, 1)})
    model.tied.weight, model.twin.weight, plain = model.table.weight, model.plain.weight, model.plain
    assert qinductor.quantize_(model, min_features=16) is model
    assert layouts_of(model) == {"plain": "int8", "twin": "int8"}
    assert model.plain is plain
    assert isinstance(plain, nn.Linear)
    assert model.twin.weight_codes is plain.weight_codes
    assert (plain.weight.shape, plain.weight.dtype) == ((64, 64), torch.float32)


def test_doing_nothing_is_said():
    with pytest.warns(QinductorWarning, match="no layer is quantized .narrower than min_features=1024"):
        qinductor.quantize_(Stack([8, 8]))
    with pytest.raises(qinductor.QinductorError, match="multiple of 64 inputs"):
        quantized("convrot_w4a4", [48, 8], strict=True)
    with pytest.warns(QinductorWarning, match="'layres.0' in skip matches no layer"):
        quantized(skip="layres.0")
    with pytest.raises(ValueError, match=r"unknown option 'mode'.*go to torch\.compile"):
        quantized(mode="reduce-overhead")
    with pytest.raises(ValueError, match="meta device"):
        qinductor.quantize_(nn.Linear(8, 8, device="meta"))


@pytest.mark.short
def test_casts_moves_and_patches_keep_the_layout():
    model, x = quantized().to(DEVICE), torch.randn(40, 256, device=DEVICE)
    run, layer = compiled(model), model.layers[0]
    before = run(x)
    layer.weight.data += 0.05 * torch.randn(64, 256, device=DEVICE)
    patched, state = run(x), copy.deepcopy(model.state_dict())
    assert sqnr(patched, before) < 10 < 30 < sqnr(patched, model(x))

    model.to("meta").to_empty(device="cpu").to(DEVICE).load_state_dict(state)
    assert torch.equal(run(x), patched)
    assert (schemes(), layer.stored_weight.layout.rotation) == (["int8", "int8"], 256)
    for cast in (lambda: model.to(torch.float16), lambda: model.type(torch.float16)):
        cast()
        assert (layer.weight.dtype, layer.weight_codes.dtype) == (torch.float16, torch.int8)
        assert torch.equal(layer.weight_scales, state["layers.0.weight_scales"])
    assert sqnr(model(x.half()), patched) > 30


WRITES = {
    "add_": lambda layer, change: layer.weight.add_(change),
    "+=": lambda layer, change: setattr(layer, "weight", layer.weight.__iadd__(change)),
    ".data =": lambda layer, change: setattr(layer.weight, "data", layer.weight.data + change),
    "Parameter": lambda layer, change: setattr(layer, "weight", nn.Parameter(layer.weight + change)),
    "views": lambda layer, change: [
        w.add_(c) for w, c in zip(layer.weight.t().chunk(2), change.t().chunk(2), strict=True)
    ],
    "slice": lambda layer, change: layer.weight.__setitem__(slice(None), layer.weight + change),
    "out=": lambda layer, change: torch.add(layer.weight, change, out=layer.weight),
    "foreach": lambda layer, change: torch._foreach_add_([layer.weight], [change]),
}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize(("scheme", "step"), [("int8", 1 / 127), ("nvfp4", 1 / 6)])
def test_a_write_of_a_tenth_of_a_step_takes_effect(write, scheme, step):
    layer = quantized(scheme, [512, 512]).layers[0]
    before = layer.weight.clone()
    change = torch.randn(512, 512) * 0.1 * step * before.abs().max()
    with torch.inference_mode():
        WRITES[write](layer, change)
    assert 0.95 < ((layer.weight - before) * change).sum() / change.square().sum() < 1.05


@pytest.mark.parametrize("scheme", ["asym_w4a8_int8", "nvfp4"])
def test_a_weight_can_be_restored_and_a_write_that_changes_nothing_costs_nothing(scheme):
    layer = quantized(scheme).layers[0]
    before, kept = layer.weight.clone(), layer.weight.data
    layer.weight.mul_(1)
    assert torch.equal(layer.weight, before)
    layer.weight.data = kept + 1
    assert layer.weight.mean() > 0.9
    layer.weight.data = kept
    assert torch.equal(layer.weight, before)
    layer.weight[3] = 0
    assert not layer.weight[3].any()
    assert sqnr(layer.weight[4:].clone(), before[4:]) > (100 if "w4a8" in scheme else 25)


def test_a_write_in_compiled_code_is_refused():
    layer = quantized().layers[0]
    with pytest.raises(Exception, match="the write would be lost"):
        Rewriter(lambda x: F.linear(x, layer.weight.mul_(2)))(torch.randn(2, 256))


def test_a_state_dict_brings_its_layout_and_opens_as_a_checkpoint(tmp_path):
    model, x = quantized("nvfp4"), torch.randn(4, 256)
    other = quantized("int8")
    other.load_state_dict(model.state_dict())
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(other(x), model(x))
    assert torch.equal(qinductor.load_(Stack([256, 64, 32]), tmp_path)(x), model(x))


def test_load_reads_what_save_pretrained_writes(tmp_path):
    model, inputs = qinductor.quantize_(tiny_flux(1, 1), min_features=0), tiny_flux_inputs(8)
    model.save_pretrained(tmp_path)
    assert torch.equal(qinductor.load_(tiny_flux(1, 1), tmp_path)(**inputs)[0], model(**inputs)[0])


def test_an_offloaded_model_is_refused():
    import accelerate

    model = accelerate.cpu_offload(Stack([8, 8]), "cpu")
    for call in (qinductor.quantize_, lambda model: qinductor.load_(model, "any")):
        with pytest.raises(ValueError, match="the model is offloaded"):
            call(model)


def test_a_float_state_dict_is_quantized_on_its_way_in():
    model, other = quantized(), Stack([256, 64, 32])
    model.load_state_dict(other.state_dict())
    x = torch.randn(4, 256)
    assert torch.equal(model(x), qinductor.quantize_(other, min_features=0)(x))


def test_copies_and_pickles_are_whole_and_apart():
    model, x = quantized("mxfp8"), torch.randn(4, 256)
    torch.save(model, pickled := io.BytesIO())
    pickled.seek(0)
    before, copies = model(x), [copy.deepcopy(model), torch.load(pickled, weights_only=False)]
    model.layers[0].weight.zero_()
    assert all(torch.equal(other(x), before) for other in copies)


def test_gradients_pass_through_and_any_backend_runs_it():
    model, x = quantized("nvfp4"), torch.randn(4, 256, requires_grad=True)
    floats = Stack([256, 64, 32])
    floats.load_state_dict(
        {
            **dict(model.named_parameters()),
            **{f"layers.{i}.weight": model.layers[i].weight for i in (0, 1)},
        }
    )
    with torch.enable_grad():
        gradients = [
            torch.autograd.grad(run(x)[:, 0].sum(), x)[0]
            for run in (floats, model, torch.compile(model, backend="aot_eager", fullgraph=True))
        ]
    assert min(sqnr(gradient, gradients[0]) for gradient in gradients[1:]) > 90


def test_gpt2s_transposed_weights_and_attention_modules():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_embd=64, n_layer=1, n_head=2, vocab_size=50)).eval()
    tokens = torch.randint(50, (1, 20))
    expected = model(tokens).logits
    run = Rewriter(qinductor.quantize_(model, min_features=0))
    assert min(sqnr(result(tokens).logits, expected) for result in (model, run)) > 30
    assert list(run.layers.values()).count("int8") == 4

    attention, x = nn.MultiheadAttention(64, 2, batch_first=True).eval(), torch.randn(1, 5, 64)
    expected = attention(x, x, x)[0]
    with pytest.warns(QinductorWarning, match="75.0% of the weights' bytes stay in float.*in_proj_weight"):
        qinductor.quantize_(attention, min_features=0)
    assert 35 < sqnr(attention(x, x, x)[0], expected) < 60


def test_what_stayed_in_float_is_quantized_by_compiling_only_if_a_scheme_is_named():
    model, x = Stack([256, 64, 32]), torch.randn(40, 256)
    qinductor.quantize_(model, scheme="int8", min_features=64)
    for scheme, expected in (("auto", "left in float by quantize_ or by the checkpoint"), ("fp8", "fp8")):
        run = Rewriter(model, scheme=scheme)
        run(x)
        assert run.layers == {"layers.0": "int8", "layers.1": expected}


class LiveBytes(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.live, self.peak = {}, 0
        self.see(list(model.parameters()))

    def see(self, values):
        for tensor in tree_leaves(values):
            if type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.live:
                    weakref.finalize(storage, self.live.pop, id(storage))
                self.live[id(storage)] = storage.nbytes()
        self.peak = max(self.peak, sum(self.live.values()))
        return values

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.see(func(*args, **kwargs or {}))


@pytest.mark.parametrize(("scheme", "share"), [("int8", 0.51), ("nvfp4", 0.29)])
def test_memory_falls_and_peaks_one_layer_above_the_float_model(scheme, share):
    model = nn.Sequential(*(nn.Linear(2048, 2048, dtype=torch.bfloat16) for _ in range(8)))
    memory = LiveBytes(model)
    floats = memory.peak
    with memory:
        qinductor.quantize_(model, scheme=scheme)
        assert memory.peak <= floats * 9 / 8
        held = sum(memory.live.values())
        assert held <= floats * share
        model(torch.randn(2, 2048, dtype=torch.bfloat16))
        model[0].weight.mul_(2)
    assert sum(memory.live.values()) == held
    del model
    gc.collect()
    assert not memory.live


@pytest.mark.parametrize("scheme", ["int8", "float8_e4m3fn", "nvfp4"])
@pytest.mark.parametrize("family", ["Wan", "FLUX.1 double", "SDXL"])
@pytest.mark.filterwarnings("ignore:.*ComfyUI will not load")
def test_fused_projections_hold_the_codes_of_their_parts(family, scheme, tmp_path):
    block, args, kwargs = block_of(family, torch.float32)
    expected = qinductor.quantize_(block, scheme=scheme, min_features=0)(*args, **kwargs)
    for module in list(block.modules()):
        if hasattr(module, "fuse_projections"):
            module.fuse_projections()
    linears = {name for name, module in block.named_modules() if isinstance(module, nn.Linear)}
    assert any(name.endswith("to_qkv") for name in linears)
    assert layouts_of(block).keys() == linears
    torch.testing.assert_close(block(*args, **kwargs), expected)
    qinductor.save(block, tmp_path / "fused.safetensors")
    torch.testing.assert_close(qinductor.load_(block, tmp_path)(*args, **kwargs), expected)


def test_projections_under_an_adapter_are_fused_with_their_codes():
    from peft import LoraConfig, inject_adapter_in_model

    block, args, kwargs = block_of("Wan", torch.float32)
    expected = qinductor.quantize_(block, min_features=0)(*args, **kwargs)
    inject_adapter_in_model(LoraConfig(r=4, target_modules=["to_q", "to_k", "to_v"]), block)
    block.attn1.fuse_projections()
    assert "attn1.to_qkv" in layouts_of(block)
    torch.testing.assert_close(block(*args, **kwargs), expected)


def test_projections_that_are_quantized_unalike_are_fused_in_float_with_a_warning():
    block, args, kwargs = block_of("Wan", torch.float32)
    expected = qinductor.quantize_(block, min_features=0, skip="attn1.to_v")(*args, **kwargs)
    with pytest.warns(QinductorWarning, match="to_qkv is in float"):
        block.attn1.fuse_projections()
    assert sqnr(block(*args, **kwargs), expected) > 90


def test_a_layer_with_its_own_forward_keeps_it():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * F.linear(x, self.weight.to(x.dtype))

    model, x = nn.Sequential(Doubled(64, 64)), torch.randn(40, 64)
    expected, run = model(x), Rewriter(qinductor.quantize_(model, min_features=0))
    assert min(sqnr(result(x), expected) for result in (model, run)) > 35
    assert run.layers == {"0": "int8"}
