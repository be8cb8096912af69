"""``QinductorConfig`` in diffusers and transformers."""

import copy
import json
import subprocess
import sys

import diffusers
import pytest
import torch
import transformers
from helpers import sqnr
from mixtures import block_of, qwen3
from models import tiny_flux, tiny_flux_inputs
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import qinductor
from qinductor import CheckpointError, QinductorConfig, QinductorWarning

TOKENS = torch.arange(7)[None]
_T5 = {"d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2, "vocab_size": 50}


def flux():
    inputs = tiny_flux_inputs(24)

    def call(model):
        cast = {k: x.to(model.dtype) if torch.is_tensor(x) else x for k, x in inputs.items()}
        return model(**cast)[0]

    return tiny_flux(1, 1), call


def llama():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=50, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config), lambda model: model(TOKENS).logits


def t5():
    """Its parent modules initialize their children's weights."""
    return transformers.T5EncoderModel(transformers.T5Config(**_T5)), lambda model: model(TOKENS)[0]


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=1, n_head=2, vocab_size=50)
    return transformers.GPT2LMHeadModel(config), lambda model: model(TOKENS).logits


def mixture():
    return qwen3(), lambda model: model(TOKENS).logits


def assert_same(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    assert ours.keys() == theirs.keys()
    assert any(name.endswith("weight_codes") for name in ours)
    for name in (name for name in ours if ours[name].numel()):
        assert ours[name].dtype == theirs[name].dtype
        assert torch.equal(*(x[name].flatten().view(torch.uint8) for x in (ours, theirs))), name


@pytest.mark.parametrize(
    ("make", "scheme"),
    [
        (flux, "int8"),
        (flux, "nvfp4"),
        (llama, "fp8"),
        (t5, "int8"),
        (gpt2, "int8"),
        (mixture, "asym_w4a8_int8"),
    ],
)
def test_it_gives_what_quantize_does_and_round_trips_in_shards(make, scheme, tmp_path, caplog):
    (plain, call), options = make(), {"scheme": scheme, "min_features": 0}
    plain.save_pretrained(tmp_path / "float", max_shard_size="20KB")
    load = type(plain).from_pretrained
    expected = qinductor.quantize_(load(tmp_path / "float", dtype=torch.bfloat16), **options)
    model = load(tmp_path / "float", dtype=torch.bfloat16, quantization_config=QinductorConfig(**options))
    assert {row.scheme for row in qinductor.report().stored if row.call == "from_pretrained"} - {None} == {
        scheme
    }
    assert_same(model, expected)
    for number, (each, size) in enumerate(((model, "3KB"), (expected, "1GB"))):
        each.save_pretrained(tmp_path / str(number), max_shard_size=size)
        again, info = load(tmp_path / str(number), dtype=torch.bfloat16, output_loading_info=True)
        assert not any(info.values())
        assert_same(again, expected)
        assert torch.equal(call(again), call(expected))
    assert len([*(tmp_path / "0").glob("*.safetensors")]) > 3
    saved = json.loads((tmp_path / "0" / "config.json").read_text())["quantization_config"]
    assert saved == {"quant_method": "qinductor", **options}


@pytest.mark.parametrize(
    ("make", "offloaded"), [(flux, "single_transformer_blocks"), (llama, "model.layers.1")]
)
def test_a_device_map_may_put_float_layers_on_disk(make, offloaded, tmp_path):
    plain, call = make()
    plain.save_pretrained(tmp_path / "float")
    leaves = {name.rpartition(".")[0] for name in (*plain.state_dict(), *dict(plain.named_buffers()))}
    places = {name: "cpu" for name in leaves if not name.startswith(offloaded)} | {offloaded: "disk"}
    given = {"device_map": places, "offload_folder": tmp_path / "offload"}
    model = type(plain).from_pretrained(
        tmp_path / "float", quantization_config=QinductorConfig(min_features=0), **given
    )
    assert 28 < sqnr(call(model), call(plain.eval())) < 100
    assert "the device map puts it on disk" in str(qinductor.report())
    qinductor.quantize_(plain, min_features=0).save_pretrained(tmp_path / "int8")
    assert torch.equal(call(type(plain).from_pretrained(tmp_path / "int8", device_map="cpu")), call(plain))
    with pytest.raises(ValueError, match=r"puts the quantized .* on disk"):
        type(plain).from_pretrained(tmp_path / "int8", **given)


def test_generate_and_loras_work_and_the_model_can_return_to_float(tmp_path):
    (plain, call), config = llama(), QinductorConfig(min_features=0, skip="*.o_proj")
    plain.save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=config, device_map="auto"
    )
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generate(TOKENS, max_new_tokens=3, min_new_tokens=3).shape == (1, 10)
    before = call(model)
    assert sqnr(call(model.dequantize()), before) > 100
    assert not [name for name in model.state_dict() if "codes" in name]
    model = type(plain).from_pretrained(tmp_path, quantization_config=config)
    model.add_adapter(LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    assert sqnr(call(model), before) < 25


def test_a_pipeline_takes_it_for_both_libraries_and_is_found_again_after_a_bare_import(tmp_path):
    parts = dict.fromkeys(("vae", "text_encoder", "tokenizer", "tokenizer_2"))
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    diffusers.FluxPipeline(scheduler, text_encoder_2=t5()[0], transformer=flux()[0], **parts).save_pretrained(
        tmp_path / "a"
    )
    mapping = dict.fromkeys(("transformer", "text_encoder_2"), QinductorConfig(min_features=0))
    for given in (
        {"quant_backend": "qinductor", "quant_kwargs": {"min_features": 0}},
        {"quant_mapping": mapping},
    ):
        config = diffusers.PipelineQuantizationConfig(**given)
        pipeline = diffusers.FluxPipeline.from_pretrained(tmp_path / "a", quantization_config=config, **parts)
        assert all("layout=int8" in repr(getattr(pipeline, name)) for name in mapping)
    pipeline.save_pretrained(tmp_path / "b")
    code = f"""if True:
        import sys, qinductor
        assert not {{"diffusers", "transformers", "torch._inductor"}} & sys.modules.keys()
        from diffusers import FluxPipeline
        pipeline = FluxPipeline.from_pretrained({str(tmp_path / "b")!r}, **{parts})
        assert all("layout=int8" in repr(getattr(pipeline, name)) for name in {[*mapping]})
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_bad_options_and_bad_files_are_named(tmp_path):
    with pytest.raises(ValueError, match="unknown option 'shceme'"):
        QinductorConfig(shceme="int8")
    plain, _ = llama()
    plain.save_pretrained(tmp_path)
    with pytest.warns(QinductorWarning, match="no layer is quantized"):
        type(plain).from_pretrained(tmp_path, quantization_config=QinductorConfig())
    qinductor.quantize_(plain, min_features=0).save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {name: x.clone() for name, x in load_file(file).items()}
    del tensors["model.layers.1.mlp.up_proj.weight_scales"]
    save_file(tensors, file)
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj.*weight_scales is missing"):
        type(plain).from_pretrained(tmp_path)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match="cut off"):
        type(plain).from_pretrained(tmp_path)


def test_a_mixture_in_fine_grained_fp8_is_stacked_without_new_codes(tmp_path):
    plain = qwen3(hidden_size=128, moe_intermediate_size=128, num_experts=3)
    plain.save_pretrained(tmp_path)
    tensors, values = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax() / 448
        tensors[name], tensors[f"{name}_scale_inv"] = (
            (tensors[name] / scale).to(torch.float8_e4m3fn),
            scale.view(1, 1),
        )
        values[name] = tensors[name].float() * scale
    save_file(tensors, tmp_path / "fp8.safetensors")
    model = qinductor.load_(
        qwen3(hidden_size=128, moe_intermediate_size=128, num_experts=3), tmp_path / "fp8.safetensors"
    )
    own = [
        [values[f"model.layers.0.mlp.experts.{n}.{x}_proj.weight"] for x in ("gate", "up")] for n in range(3)
    ]
    assert torch.equal(block_of(model).experts.gate_up_proj, torch.stack([*map(torch.cat, own)]))
    assert {row.scheme for row in qinductor.report().stored if "proj" in row.name} == {"fp8_block"}
    assert 15 < sqnr(model(TOKENS).logits, plain(TOKENS).logits) < 40


def test_banks_return_to_float_and_refuse_an_adapter(tmp_path):
    plain, call = mixture()
    plain.save_pretrained(tmp_path)
    model = type(plain).from_pretrained(tmp_path, quantization_config=QinductorConfig(min_features=0))
    adapter = LoraConfig(target_modules=["q_proj"], target_parameters=["experts.down_proj"], r=2)
    with pytest.raises(ValueError, match=r"experts\.down_proj, which is quantized"):
        get_peft_model(copy.deepcopy(model), adapter)
    before, loaded = call(model), qinductor.load_(copy.deepcopy(model), tmp_path)
    for each, expected in ((model.dequantize(), before), (loaded, call(plain))):
        assert each.state_dict().keys() == plain.state_dict().keys()
        assert type(block_of(each).experts) is type(block_of(plain).experts)
        assert sqnr(call(each), expected) > 100
    assert "experts.lora_A" in str([*get_peft_model(model, adapter).state_dict()])


def test_the_files_decide_what_is_quantized_and_not_an_older_config(tmp_path):
    plain, _ = llama()
    plain.config.quantization_config = {"quant_method": "qinductor", "min_features": 0}
    plain.save_pretrained(tmp_path / "float")
    model = type(plain).from_pretrained(tmp_path / "float")
    plain.config.quantization_config = {"quant_method": "fp8"}
    qinductor.quantize_(plain, min_features=0).save_pretrained(tmp_path / "int8")
    assert_same(type(plain).from_pretrained(tmp_path / "int8"), model)
    body = transformers.LlamaModel.from_pretrained(tmp_path / "int8", num_hidden_layers=1)
    assert_same(body.layers[0], model.model.layers[0])


def test_diffusers_reads_a_pickled_file_and_forgets_the_config_with_the_codes(tmp_path):
    model = qinductor.quantize_(flux()[0], min_features=0)
    model.save_pretrained(tmp_path, safe_serialization=False)
    again = type(model).from_pretrained(tmp_path, use_safetensors=False)
    assert_same(again, model)
    assert "quantization_config" not in again.dequantize().config
