"""Compile every candidate kernel of a full-sized block for a GPU that need not be present.

    python tests/support/compile_ahead.py sm_90 flux:fp8 language:int8 stored:nvfp4,mxfp8

Prints a line of JSON for each kernel. It is a script because Triton cannot both interpret and compile in
one process.
"""

import copy
import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import interpreter
import torch

interpreter.pretend_triton_has_a_cpu_driver()

import models  # noqa: E402
import triton  # noqa: E402
from torch._inductor.codecache import PyCodeCache  # noqa: E402
from torch._inductor.graph import GraphLowering  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from qinductor import SpikeSchedule, _torch, backend, hardware, lowerings, ops, quantize_  # noqa: E402
from qinductor.layouts.gguf import TYPES  # noqa: E402
from qinductor.layouts.weight import QuantizedWeight  # noqa: E402
from qinductor.modules.holder import hold  # noqa: E402

# Processors, and the bytes of shared memory that a program may use.
CARDS = {
    "sm_80": (108, 166912),
    "sm_86": (82, 101376),
    "sm_89": (128, 101376),
    "sm_90": (132, 232448),
    "sm_100": (148, 232448),
    "sm_120": (170, 101376),
    "sm_121": (48, 101376),
    "gfx942": (304, 65536),
    "gfx1100": (48, 65536),
    "gfx1201": (32, 65536),
}


class Lowered(BaseException):
    pass


class Ragged(torch.nn.Module):
    """What FLUX leaves out: sizes that divide nothing, a batch, an affine norm, exact GELU, a 2 × 2 RoPE."""

    def __init__(self):
        super().__init__()
        self.norm, self.head_norm = torch.nn.LayerNorm(252), torch.nn.RMSNorm(26)
        self.linear = torch.nn.Linear(252, 130)

    def forward(self, x, gate, residual, matrices):
        y = residual + gate * self.linear(torch.nn.functional.gelu(self.norm(x)))
        return models.Reference.rope(self.head_norm(y.unflatten(-1, (5, 26))), matrices)


def candidates(target, model, arguments, **options):
    """The template choices that the autotuner would be offered, had this machine that card."""
    found = []

    def first_wins(name, choices, inputs, layout, generators, check):
        found.extend(getattr(choice, "_pass", choice) for choice in choices)
        return choices[0].output_node(), 0

    options |= {"cpu_backend": "triton", "fx_graph_cache": False, "min_features": 0, "cuda_ops": False}
    with (
        mock.patch.object(hardware, "target_of", return_value=target),
        mock.patch.object(_torch, "autotune", first_wins),
        mock.patch.object(GraphLowering, "compile_to_module", side_effect=Lowered),
        # Inductor assumes that inputs are aligned on a GPU only.
        mock.patch("torch._inductor.graph.should_assume_input_aligned", return_value=True),
        torch.no_grad(),
    ):
        try:
            torch.compile(model, backend="qinductor", fullgraph=True, options=options)(*arguments)
        except Lowered:
            return [choice for choice in found if choice]
    raise AssertionError("the graph was not lowered")


def build(choice, target):
    request = choice.bmreq
    kernel = getattr(
        PyCodeCache.load_by_key_path(request.module_cache_key, request.module_path), request.kernel_name
    )
    meta = kernel.triton_meta
    source = ASTSource(kernel.fn, meta["signature"], meta["constants"], meta["configs"][0])
    gpu = GPUTarget("cuda", target.sm, 32) if target.sm else GPUTarget("hip", target.name, target.warp_size)
    return triton.compile(source, gpu, {"num_warps": request.num_warps, "num_stages": request.num_stages})


def spilled_bytes(binary):
    if "cubin" not in binary.asm:
        return int(re.search(r"ScratchSize: (\d+)", binary.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def describe(choice, binary, target):
    assembly = binary.asm.get("ptx") or binary.asm["amdgcn"]
    matrix = r"wgmma\.mma_async|tcgen05\.mma|mma\.sync|block_scale|v_mfma|v_wmma"
    instructions = rf"\b({matrix}|cp\.async\.bulk\.tensor|tanh\.approx)"
    return {
        "kernel": choice.bmreq.kernel_name.removeprefix("triton_qinductor_"),
        "fits": binary.metadata.shared <= target.shared_memory,
        "shared": binary.metadata.shared,
        "spilled": spilled_bytes(binary),
        "scalar_loads": len(
            re.findall(r"ld\.global(?:\.\w+(?:::\w+)?)*?(?<!v[248])\.[bu](?:16|32) ", assembly)
        ),
        "barriers_left": assembly.count("mbarrier.init") - assembly.count("mbarrier.inval"),
        # Four threads share a row of an operand. Deeper pieces than that allows give wrong products.
        "too_deep": any(
            4 * int(piece) > int(depth)
            for depth, piece in re.findall(
                r"tt\.dot .*?x(\d+)x\w+, #ttg\.dot_op<.*?kWidth = (\d+)", binary.asm["ttgir"]
            )
        )
        and bool(target.sm),
        "instructions": sorted(set(re.findall(instructions, assembly))),
        "description": choice.description,
    }


def flux_candidates(target, scheme):
    with torch.device("meta"):
        flux, arguments, _ = models.flux_block("bfl", "single", 24, 128, 1, 512, 4096, device="meta")
    arguments = torch.utils._pytree.tree_map(lambda x: torch.empty_like(x, device="cpu"), arguments)
    choices = candidates(target, flux.to_empty(device="cpu"), arguments, scheme=scheme)
    arguments = (
        torch.empty(3, 50, 252).half(),
        torch.empty(3, 1, 130).half(),
        torch.empty(3, 50, 130).half(),
        torch.empty(50, 1, 13, 2, 2),
    )
    return choices + candidates(target, Ragged().half(), arguments, scheme=scheme, fast_accum=False)


def lora_candidates(target, scheme):
    """The single block with an unfused LoRA, whose kernels each load one more operand or store one."""
    from peft import LoraConfig, inject_adapter_in_model

    with torch.device("meta"):
        flux, arguments, _ = models.flux_block("bfl", "single", 24, 128, 1, 512, 4096, device="meta")
    arguments = torch.utils._pytree.tree_map(lambda x: torch.empty_like(x, device="cpu"), arguments)
    config = LoraConfig(r=32, target_modules=["linear1", "linear2"])
    found = candidates(
        target, inject_adapter_in_model(config, flux.to_empty(device="cpu")), arguments, scheme=scheme
    )
    return [choice for choice in found if re.search("adapt|keep", choice.description)]


def language_candidates(target, scheme):
    """The MLP of Llama-3-8B, decoding and on many tokens, and the public functions."""
    with torch.device("meta"):
        norm, up, down = torch.nn.RMSNorm(4096), torch.nn.Linear(4096, 28672), torch.nn.Linear(14336, 4096)
    torch.nn.ModuleList([norm, up, down]).bfloat16().to_empty(device="cpu")

    def mlp(x):
        h = x + x.flip(0)
        a, b = up(norm(h)).chunk(2, -1)
        return h + down(torch.nn.functional.silu(a) * b)

    def model(few, many, wide):
        by_groups = ops.act_mul_and_fp8_group_quant(wide, "gelu", 128, torch.float8_e4m3fn)
        return (
            mlp(few),
            mlp(many),
            ops.fused_silu_mul(wide),
            by_groups,
            ops.act_mul_and_mxfp4_quant(wide, "silu"),
        )

    arguments = [torch.empty(size, dtype=torch.bfloat16) for size in ((1, 4096), (4096, 4096), (8192, 28672))]
    return candidates(target, model, arguments, scheme=scheme)


def video_candidates(target, scheme):
    """At their real widths: H3's gathered modulation and partial RoPE, the norms across heads of Wan and
    LTX-2, Z-Image's norms after a layer, and Krea 2's gate.
    """
    from diffusers.models.transformers.transformer_ltx2 import apply_split_rotary_emb

    layers = {n: torch.nn.Linear(n, n, bias=False, dtype=torch.bfloat16) for n in (5376, 3840)}

    def norm(x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], layers[5376].weight[0, : x.shape[-1]] * 2)

    def h3(x, table, index, heads, cos):
        scale, shift, gate = (rows.index_select(0, index) for rows in table)
        heads = norm(heads)
        first, second = (front := heads[..., :96]).chunk(2, -1)
        turned = front * cos + torch.cat([-second, first], -1) * cos.flip(0)
        return x + gate * layers[5376](norm(x) * (1 + scale) + shift), torch.cat(
            [turned, heads[..., 96:]], -1
        )

    def wan(x, matrices):
        return models.Reference.rope(norm(x).unflatten(-1, (40, 128)), matrices)

    def ltx2(x, tables):
        return apply_split_rotary_emb(norm(x), tables.transpose(-2, -3))

    def z_image(x, y, gate):
        x = x + gate * norm(layers[3840](x * y.sigmoid()))
        return x + gate * norm(layers[3840](norm(x) * gate))

    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    tokens = 4096
    index = torch.zeros(tokens, dtype=torch.long)
    calls = {
        h3: (half(1, tokens, 5376), half(3, 6, 5376), index, half(1, tokens, 56, 128), half(tokens, 1, 96)),
        wan: (half(1, tokens, 5120), torch.empty(tokens, 1, 64, 2, 2)),
        ltx2: (half(1, tokens, 4096), torch.empty(2, 1, tokens, 32, 64)),
        z_image: (half(1, tokens, 3840), half(1, tokens, 3840), half(1, 1, 3840)),
    }
    found = [x for model, given in calls.items() for x in candidates(target, model, given, scheme=scheme)]
    return [choice for choice in found if re.search("gather|norm|gate", choice.description)]


def gated_candidates(target, scheme):
    """A gated MLP of Z-Image's width, alone and with an unfused LoRA. Then a shallow one, and GELU."""
    from diffusers.models.transformers.transformer_z_image import FeedForward
    from peft import LoraConfig, inject_adapter_in_model

    def block(mlp, x):
        return x + x[:1] * mlp(x)

    with torch.device("meta"):
        wide, narrow = FeedForward(3840, 10240).bfloat16(), FeedForward(128, 256).bfloat16()
    found = []
    for mlp, adapted in ((wide, False), (wide, True), (narrow, True)):
        mlp.to_empty(device="cpu")
        if adapted:
            inject_adapter_in_model(LoraConfig(r=32, target_modules=["w1", "w2", "w3"]), mlp)
        x = torch.empty(4096, mlp.w1.in_features, dtype=torch.bfloat16)
        found += candidates(target, block, [mlp, x], scheme=scheme)
    x = torch.empty(4096, 3840, dtype=torch.bfloat16)
    for gelu in (torch.nn.GELU(), torch.nn.GELU("tanh")):
        found += candidates(target, torch.nn.Sequential(wide.w1, gelu, wide.w2), [x], scheme=scheme)
    return [choice for choice in found if re.search("glu|low_rank", choice.description)]


def rows_candidates(target, scheme):
    """The small tiles, which are offered where the usual ones would leave processors idle."""
    layer = torch.nn.Linear(2048, 2048, dtype=torch.bfloat16)
    arguments = [torch.empty(rows, 2048, dtype=torch.bfloat16) for rows in (16, 64, 512)]
    found = candidates(target, lambda *xs: [x + x[:1] * layer(x) for x in xs], arguments, scheme=scheme)
    return [
        choice
        for choice in found
        if re.search("gemm_\\d.*BLOCK_K=(128|256|512)", choice.name + choice.description)
    ]


def stored_candidates(target, schemes):
    """A layer in each of some layouts, decoding and on many rows."""
    layers = [torch.nn.Linear(3072, 256, dtype=torch.bfloat16) for _ in schemes.split(",")]
    for layer, scheme in zip(layers, schemes.split(","), strict=True):
        quantize_(layer, scheme=scheme, min_features=0)
    arguments = [torch.empty(rows, 3072, dtype=torch.bfloat16) for rows in (2, 4096)]
    found = candidates(target, lambda *xs: [layer(x) for layer in layers for x in xs], arguments)
    return [
        choice
        for choice in found
        if re.search(r"unpack|microscaled|GROUP=(16|32)", choice.name + choice.description)
    ]


def experts_candidates(target, schemes):
    """Four of Qwen3-30B-A3B's experts, on a prompt and on a token."""
    import mixtures

    block = mixtures.block_of(mixtures.qwen3(hidden_size=2048, moe_intermediate_size=768, num_experts=4))
    blocks = [quantize_(copy.deepcopy(block).bfloat16(), scheme=scheme) for scheme in schemes.split(",")]
    arguments = [torch.empty(1, tokens, 2048, dtype=torch.bfloat16) for tokens in (1, 512)]
    found = candidates(target, lambda *xs: [block(x) for block in blocks for x in xs], arguments)
    return [choice for choice in found if "grouped" in choice.name]


def gguf_candidates(target, kinds):
    layers = [torch.nn.Linear(3072, 256, dtype=torch.bfloat16) for _ in kinds.split(",")]
    for layer, kind in zip(layers, kinds.split(","), strict=True):
        hold(layer, QuantizedWeight.of(layer.weight, TYPES[kind], layer.weight.device), torch.bfloat16)
    arguments = [torch.empty(rows, 3072, dtype=torch.bfloat16) for rows in (2, 4096)]
    found = candidates(target, lambda *xs: [layer(x) for layer in layers for x in xs], arguments)
    return [choice for choice in found if "unpack" in choice.name + choice.description]


def conv_candidates(target, scheme):
    """A VAE's ResNet block, a downsampler of SDXL's width, and sizes that divide nothing."""
    nn = torch.nn
    norm, wide = nn.GroupNorm(32, 512), nn.Conv2d(512, 512, 3, padding=1)
    strided, ragged = nn.Conv2d(320, 320, 3, 2, 1), nn.Conv3d(20, 26, 2, groups=2)
    nn.ModuleList([norm, wide, strided, ragged]).bfloat16()

    def model(x, y, z):
        return x + wide(nn.functional.silu(norm(x))), strided(y), ragged(z)

    sizes = ((1, 256, 256, 512), (2, 128, 128, 320), (1, 9, 9, 9, 20))
    arguments = [torch.empty(size, dtype=torch.bfloat16).movedim(-1, 1) for size in sizes]
    found = candidates(target, model, arguments, scheme=scheme, conv=True)
    producer = next(
        choice for choice in found if "saturate" in choice.description and "norm" in choice.description
    )
    return [producer, *(choice for choice in found if "TAPS" in choice.description)]


def attention_candidates(target, kind):
    """FLUX's single block in a sparse step, and other heads with a short last block."""
    with torch.device("meta"):
        flux, arguments, _ = models.flux_block("bfl", "single", 24, 128, 1, 512, 4096, device="meta")
    arguments = torch.utils._pytree.tree_map(lambda x: torch.empty_like(x, device="cpu"), arguments)
    flux.to_empty(device="cpu")

    def model(heads, *arguments):
        ragged = [
            x.transpose(1, 2)
            for x in (*heads.unflatten(-1, (3, -1, 64)).unbind(2), heads.unflatten(-1, (-1, 128)))
        ]
        sdpa = torch.nn.functional.scaled_dot_product_attention
        wide = heads[..., :256].unsqueeze(1)
        return flux(*arguments), sdpa(*ragged[:3]), sdpa(*ragged[3:] * 3), sdpa(wide, wide, wide)

    def sparse_variant(rewritten, inputs, settings):
        variants = rewritten.context.variants
        given = [*inputs, *_torch.fakes_like([variants.selection])]
        lowerings.compile_graph(variants.sparse, given, settings.inductor, settings.pins, False)

    schedule = SpikeSchedule()
    schedule.start(1)
    with schedule.step(0), mock.patch.object(backend, "_compile", sparse_variant):
        heads = torch.empty(2, 1370, 384, dtype=torch.bfloat16)
        found = candidates(target, model, (heads, *arguments), scheme="none", attention=kind)
    return [choice for choice in found if "map_rows" not in choice.name]


def forms_candidates(target, kind):
    """Causal grouped heads, a whole mask, a mask of keys, and the widest and an odd head."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def model(q, kv, bias, wide, odd):
        masked = (sdpa(q, kv, kv, mask, enable_gqa=True) for mask in (bias, bias[:1] > 0))
        return sdpa(q, kv, kv, is_causal=True, enable_gqa=True), *masked, sdpa(*wide), sdpa(*odd)

    sizes = (1, 32, 2000, 128), (1, 8, 2000, 128), (2000, 2000), (3, 1, 8, 2000, 256), (3, 2, 16, 4096, 72)
    given = [torch.empty(size, dtype=torch.bfloat16) for size in sizes]
    return candidates(target, model, given, scheme="none", attention=kind)


def masked_candidates(target, kind):
    """Krea 2's grouped heads under a boolean mask, and narrow heads with a bias and a short last block."""
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def model(q, kv, keep, narrow, prompt, bias):
        k, v = (x.repeat_interleave(4, 2).transpose(1, 2) for x in kv.unbind(2))
        return sdpa(q.transpose(1, 2), k, v, keep), sdpa(narrow, *prompt, bias)

    sizes = (
        (1, 4608, 48, 128),
        (1, 4608, 2, 12, 128),
        (2, 8, 2000, 64),
        (2, 2, 8, 1000, 64),
        (2, 8, 1, 1000),
    )
    q, kv, *rest = (torch.empty(size, dtype=torch.bfloat16) for size in sizes)
    keep = torch.empty(1, 1, 1, 4608, dtype=torch.bool)
    return candidates(target, model, (q, kv, keep, *rest), scheme="none", attention=kind)


def main(name, *jobs):
    # The source is compiled, never launched, so the guard on ROCm's Triton release is beside the point.
    release = hardware.triton_version() if name.startswith("sm") else (99, 0)
    target = hardware.Target(name, *CARDS[name], triton=release)
    makers = {"flux": flux_candidates, "language": language_candidates, "stored": stored_candidates}
    makers |= {"lora": lora_candidates, "conv": conv_candidates, "attention": attention_candidates}
    makers |= {
        "experts": experts_candidates,
        "gguf": gguf_candidates,
        "rows": rows_candidates,
        "video": video_candidates,
        "gated": gated_candidates,
        "forms": forms_candidates,
        "masked": masked_candidates,
    }
    for model, scheme in (job.split(":") for job in jobs):
        torch.compiler.reset()
        for choice in makers[model](target, scheme):
            print(json.dumps({"model": model, **describe(choice, build(choice, target), target)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
