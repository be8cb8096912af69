"""FLUX blocks in the spellings that the passes must recognise, at any size."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import nn


def randomize(model):
    """Norm weights start as ones, which would hide a kernel that ignored them."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 and "norm" in name and name.endswith(("weight", "scale")):
            centre = float(parameter.is_meta or parameter.any())  # some models add the 1 themselves
            nn.init.uniform_(parameter, centre - 0.5, centre + 0.5)
    return model.eval()


class Reference:
    """Black Forest Labs' spelling: RMSNorm by hand, einops, nothing in place."""

    class HeadNorm(nn.Module):
        def __init__(self, size):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(size))

        def forward(self, x):
            wide = x.float()
            return (wide * torch.rsqrt(torch.mean(wide**2, dim=-1, keepdim=True) + 1e-6)).to(
                x.dtype
            ) * self.scale

    @staticmethod
    def heads(qkv, count):
        return rearrange(qkv, "b s (three h d) -> three b h s d", three=3, h=count)

    @staticmethod
    def rope(x, matrices):
        pairs = x.float().reshape(*x.shape[:-1], -1, 1, 2)
        return (
            (matrices[..., 0] * pairs[..., 0] + matrices[..., 1] * pairs[..., 1]).reshape(*x.shape).type_as(x)
        )

    @staticmethod
    def modulate(x, scale, shift):
        return (1 + scale) * x + shift

    @staticmethod
    def add_gated(x, gate, y):
        return x + gate * y


class InPlace:
    """ComfyUI's spelling: ``addcmul``, ``view`` and ``permute``, and writes to the block's own inputs."""

    HeadNorm = nn.RMSNorm

    @staticmethod
    def heads(qkv, count):
        return qkv.view(*qkv.shape[:2], 3, count, -1).permute(2, 0, 3, 1, 4)

    @staticmethod
    def rope(x, matrices):
        pairs = x.to(dtype=matrices.dtype).reshape(*x.shape[:-1], -1, 1, 2)
        turned = matrices[..., 0] * pairs[..., 0]
        turned.addcmul_(matrices[..., 1], pairs[..., 1])
        return turned.reshape(*x.shape).type_as(x)

    @staticmethod
    def modulate(x, scale, shift):
        return torch.addcmul(shift, x, 1 + scale)

    @staticmethod
    def add_gated(x, gate, y):
        x += y * gate
        return x


class Stream(nn.Module):
    """The layers of one stream of tokens. With ``single``, attention and the MLP share both linears."""

    def __init__(self, style, heads, head_dim, single):
        super().__init__()
        self.style, self.count, self.width = style, heads, heads * head_dim
        width = self.width
        self.mod = nn.Linear(width, (3 if single else 6) * width)
        self.linear1 = nn.Linear(width, (7 if single else 3) * width)
        self.linear2 = nn.Linear((5 if single else 1) * width, width)
        self.query_norm, self.key_norm = style.HeadNorm(head_dim), style.HeadNorm(head_dim)
        if not single:
            self.mlp = nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
            )

    def modulation(self, vec):
        return self.mod(F.silu(vec))[:, None].split(self.width, dim=-1)

    def normed(self, x, scale, shift):
        return self.style.modulate(F.layer_norm(x, (self.width,), eps=1e-6), scale, shift)

    def qkv(self, projected):
        q, k, v = self.style.heads(projected, self.count)
        return self.query_norm(q).to(v), self.key_norm(k).to(v), v

    def attend(self, q, k, v, matrices):
        out = F.scaled_dot_product_attention(self.style.rope(q, matrices), self.style.rope(k, matrices), v)
        return rearrange(out, "b h s d -> b s (h d)")


class SingleBlock(Stream):
    def __init__(self, style, heads, head_dim):
        super().__init__(style, heads, head_dim, single=True)

    def forward(self, x, vec, matrices):
        shift, scale, gate = self.modulation(vec)
        qkv, mlp = torch.split(
            self.linear1(self.normed(x, scale, shift)), [3 * self.width, 4 * self.width], -1
        )
        both = torch.cat((self.attend(*self.qkv(qkv), matrices), F.gelu(mlp, approximate="tanh")), 2)
        return (self.style.add_gated(x, gate, self.linear2(both)),)


class DoubleBlock(nn.Module):
    def __init__(self, style, heads, head_dim):
        super().__init__()
        self.txt, self.img = (Stream(style, heads, head_dim, single=False) for _ in range(2))

    def forward(self, txt, img, vec, matrices):
        streams = [(self.txt, txt, self.txt.modulation(vec)), (self.img, img, self.img.modulation(vec))]
        qkv = [s.qkv(s.linear1(s.normed(x, mod[1], mod[0]))) for s, x, mod in streams]
        attended = self.img.attend(*(torch.cat(pair, dim=2) for pair in zip(*qkv, strict=True)), matrices)
        outputs = []
        parts = (attended[:, : txt.shape[1]], attended[:, txt.shape[1] :])
        for (s, x, mod), part in zip(streams, parts, strict=True):
            x = s.style.add_gated(x, mod[2], s.linear2(part))
            outputs.append(s.style.add_gated(x, mod[5], s.mlp(s.normed(x, mod[4], mod[3]))))
        return tuple(outputs)


def flux_block(
    spelling, kind, heads=2, head_dim=32, batch=2, text=5, image=14, dtype=torch.bfloat16, device="cpu"
):
    """A block, its arguments, and the arguments that its outputs are residuals of."""
    width, like = heads * head_dim, {"dtype": dtype, "device": device}
    txt, img = torch.randn(batch, text, width, **like), torch.randn(batch, image, width, **like)
    vec = 4 * torch.randn(batch, width, **like)
    angles = 6 * torch.rand(text + image, head_dim // 2, device=device)
    cos, sin = angles.cos(), angles.sin()
    if spelling.startswith("diffusers"):
        from diffusers.models.transformers import transformer_flux as flux

        block_class = flux.FluxSingleTransformerBlock if kind == "single" else flux.FluxTransformerBlock
        block = randomize(block_class(width, heads, head_dim)).to(**like)
        if spelling == "diffusers fused":
            block.attn.fuse_projections()
        return (
            block,
            (img, txt, vec, (cos.repeat_interleave(2, -1), sin.repeat_interleave(2, -1))),
            (txt, img),
        )
    style = {"bfl": Reference, "comfyui": InPlace}[spelling]
    matrices = torch.stack([cos, -sin, sin, cos], -1).unflatten(-1, (2, 2)).repeat(batch, 1, 1, 1, 1, 1)
    tokens = (torch.cat([txt, img], 1),) if kind == "single" else (txt, img)
    block = (SingleBlock if kind == "single" else DoubleBlock)(style, heads, head_dim)
    return randomize(block).to(**like), (*tokens, vec, matrices), tokens


def tiny_flux(layers=1, single_layers=2):
    from diffusers import FluxTransformer2DModel

    sizes = {
        "attention_head_dim": 32,
        "num_attention_heads": 2,
        "axes_dims_rope": (8, 12, 12),
        "in_channels": 16,
    }
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32}
    return randomize(FluxTransformer2DModel(num_layers=layers, num_single_layers=single_layers, **sizes))


def comfyui_sized_flux(single_layers=1):
    """ComfyUI takes the size of a head, and with it RoPE's axes, for granted."""
    from diffusers import FluxTransformer2DModel

    sizes = {"num_attention_heads": 2, "joint_attention_dim": 256, "num_layers": 1}
    return FluxTransformer2DModel(guidance_embeds=True, num_single_layers=single_layers, **sizes).eval()


def tiny_flux_inputs(tokens, batch=1, device="cpu", dtype=torch.float32):
    like = {"device": device, "dtype": dtype}
    return {
        "hidden_states": torch.randn(batch, tokens, 16, **like),
        "encoder_hidden_states": torch.randn(batch, 7, 32, **like),
        "pooled_projections": torch.randn(batch, 32, **like),
        "timestep": torch.rand(batch, **like),
        "img_ids": torch.randint(0, 16, (tokens, 3), device=device).float(),
        "txt_ids": torch.zeros(7, 3, device=device),
        "return_dict": False,
    }


def tiny_llama(**config):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, **config)).eval()
