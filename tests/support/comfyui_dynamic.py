"""The nodes under ComfyUI's dynamic VRAM, with its real allocator, which must start before torch does."""

import comfy_aimdo.control

comfy_aimdo.control.init()

import pytest  # noqa: E402
import torch  # noqa: E402
from comfyui_host import as_comfyui_runs_nodes, compile_node, load, sample, with_lora  # noqa: E402, F401
from helpers import schemes, sqnr  # noqa: E402

# isort: split
import comfy.memory_management  # noqa: E402
import comfy.model_patcher  # noqa: E402

assert comfy_aimdo.control.init_devices([(0, 0)])
comfy.model_patcher.CoreModelPatcher = comfy.model_patcher.ModelPatcherDynamic
comfy.memory_management.aimdo_enabled = True


@pytest.mark.parametrize("scheme", ["float", "int8_tensorwise"])
def test_a_paged_model_is_quantized_and_follows_its_loras(load, scheme):  # noqa: F811
    plain = load(scheme, torch.bfloat16)
    before, expected = sample(plain), sample(with_lora(plain))
    model = compile_node(plain)
    assert model.is_dynamic()
    assert model.model is plain.model
    assert sqnr(sample(model), before) > 27
    assert schemes().count("int8" if scheme == "float" else scheme) >= 10
    for _ in range(2):
        patched = sample(with_lora(model))
        assert sqnr(patched, before) < 20 < 25 < sqnr(patched, expected)
    assert sqnr(sample(model), before) > 27
