"""ComfyUI's own denoisers, with random weights. Import this only after ComfyUI's arguments are set."""

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import torch
from comfy.ldm.flux.model import Flux
from comfy.ldm.krea2.model import SingleStreamDiT
from comfy.ldm.lightricks.av_model import LTXAVModel
from comfy.ldm.lumina.model import NextDiT
from comfy.ldm.minimax.model import MiniMaxH3Model
from comfy.ldm.qwen_image.model import QwenImageTransformer2DModel
from comfy.ldm.wan.model import WanModel
from comfy.patcher_extension import WrapperExecutor, WrappersMP

_HEADS = {"attention_head_dim": 32, "num_attention_heads": 2, "num_layers": 2}
_H3 = {"hidden_size": 48, "ffn_hidden_size": 128, "text_dim": 40, "rope_inv_freq_len": 4}
_H3 |= {"time_embed_hidden_size": 48, "time_embed_dim": 32, "token_refiner_num_layers": 1}
_LTX = {"cross_attention_dim": 64, "audio_cross_attention_dim": 32, "caption_channels": 40}
_LTX |= {"audio_attention_head_dim": 16, "audio_num_attention_heads": 2, "rope_type": "split"}
_LTX |= {"connector_attention_head_dim": 20, "connector_num_attention_heads": 2, "connector_num_layers": 1}
_Z = {"dim": 256, "n_heads": 2, "n_kv_heads": 2, "n_layers": 2, "n_refiner_layers": 1, "in_channels": 16}
_Z |= {"cap_feat_dim": 40, "axes_dims": (32, 48, 48), "qk_norm": True, "z_image_modulation": True}
_KREA = {"features": 128, "heads": 4, "kvheads": 2, "layers": 2, "txtdim": 40, "txtheads": 2, "txtkvheads": 2}
_WAN = {"dim": 64, "ffn_dim": 128, "num_heads": 2, "num_layers": 2, "text_dim": 40}

_FLUX = {
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 768,
    "mlp_ratio": 4.0,
    "theta": 10000,
    "patch_size": 2,
}
_FLUX |= {"qkv_bias": True, "guidance_embed": False, "txt_ids_dims": [], "axes_dim": [16, 56, 56]}
_TINY_FLUX = {"context_in_dim": 40, "hidden_size": 256, "num_heads": 2, "depth": 1, "depth_single_blocks": 3}

# The class, its sizes, the shapes of its latents, the width of its prompt, and further arguments.
MODELS = {
    "FLUX.1": (Flux, _FLUX | _TINY_FLUX, [(1, 16, 12, 12)], 40, {}),
    "MiniMax H3": (MiniMaxH3Model, _HEADS | _H3, [(1, 24, 2, 6, 8), (1, 32, 2, 5)], 40, {}),
    "LTX-2": (LTXAVModel, _HEADS | _LTX, [(1, 128, 2, 4, 5), (1, 8, 18, 16)], 80, {}),
    "Z-Image": (NextDiT, _Z | {"pad_tokens_multiple": 32}, [(1, 16, 12, 12)], 40, {"num_tokens": 19}),
    "Krea 2": (SingleStreamDiT, _KREA, [(1, 16, 12, 12)], 12 * 40, {}),
    "Wan": (WanModel, _WAN, [(1, 16, 2, 6, 8)], 40, {}),
    "Qwen-Image": (
        QwenImageTransformer2DModel,
        _HEADS | {"joint_attention_dim": 40, "axes_dims_rope": (8, 12, 12)},
        [(1, 16, 1, 12, 12)],
        40,
        {},
    ),
}

# The same at their real widths, for pictures of 1024 × 1024 and for 5 of H3's 50 blocks on 38,208 tokens.
_REAL_FLUX = {
    "context_in_dim": 4096,
    "hidden_size": 3072,
    "num_heads": 24,
    "depth": 19,
    "depth_single_blocks": 38,
}
_REAL_Z = {
    "dim": 3840,
    "n_heads": 30,
    "n_kv_heads": 30,
    "n_layers": 30,
    "n_refiner_layers": 2,
    "cap_feat_dim": 2560,
}
_REAL_Z |= {"axes_lens": (1536, 512, 512), "ffn_dim_multiplier": 8 / 3, "pad_tokens_multiple": 32}
_PICTURE = [(1, 16, 128, 128)]
REAL = {
    "FLUX.1": (Flux, _FLUX | _REAL_FLUX, _PICTURE, (512, 4096), {}),
    "Z-Image": (NextDiT, _Z | _REAL_Z, _PICTURE, (77, 2560), {"num_tokens": 77}),
    "Krea 2": (SingleStreamDiT, {}, _PICTURE, (77, 12 * 2560), {}),
    "MiniMax H3": (MiniMaxH3Model, {"num_layers": 5}, [(1, 24, 37, 48, 84), (1, 32, 2, 417)], (77, 5120), {}),
}


class Denoiser(torch.nn.Module):
    """What the nodes need of ComfyUI's `BaseModel`."""

    def __init__(self, name, dtype, *, is_real=False, weights=None):
        """``weights`` are those of a quantized file."""
        super().__init__()
        kind, sizes, latents, prompt, self.more = (REAL if is_real else MODELS)[name]
        device = comfy.model_management.get_torch_device()
        place = {"dtype": dtype, "device": device}
        operations = comfy.ops.mixed_precision_ops({}, dtype) if weights else comfy.ops.disable_weight_init
        self.diffusion_model = kind(**sizes, **place, operations=operations)
        if weights:
            self.diffusion_model.load_state_dict(weights)
        self.requires_grad_(False)
        for key, x in {} if weights else self.state_dict().items():
            x.normal_(x.dim() == 1 and key.endswith("weight"), x.shape[-1] ** -0.5 if x.dim() else 1)
        self.latents, self.dtype = [torch.randn(shape, **place) for shape in latents], dtype
        self.prompt = torch.randn(1, *(prompt if is_real else (19, prompt)), **place)
        self.patcher = lambda: comfy.model_patcher.ModelPatcher(self, device, torch.device("cpu"))

    def get_dtype_inference(self):
        return self.dtype

    def _apply_model(self, x, timestep, concat, prompt, control, options):
        latents = [x.clone() for x in self.latents]
        given = latents if len(latents) > 1 else latents[0]
        result = self.diffusion_model(given, timestep, prompt, transformer_options=options, **self.more)
        return result[0] if len(latents) > 1 else result


def step(patcher, timestep=0.5):
    """One call of the model, through the wrappers that nodes have left on its patcher."""
    model, wrappers = patcher.model, patcher.get_all_wrappers(WrappersMP.APPLY_MODEL)
    x, options = model.latents[0], dict(patcher.model_options["transformer_options"])
    executor = WrapperExecutor.new_class_executor(model._apply_model, model, wrappers)
    return executor.execute(x, torch.tensor([timestep], device=x.device), None, model.prompt, None, options)
