"""Load FLUX files in a real ComfyUI, and store each one's output beside it.

    python tests/support/comfyui.py COMFYUI INPUTS FILE...

It is a script because importing ComfyUI changes torch's settings.
"""

import sys

import torch
from safetensors.torch import load_file, save_file


def main(home, inputs, *files):
    sys.path.insert(0, home)
    from comfy.cli_args import args

    args.cpu = True
    import comfy.sd

    given = {name: value.float() for name, value in load_file(inputs).items()}
    for file in files:
        model = comfy.sd.load_diffusion_model(file, {"dtype": torch.float32}).model.diffusion_model
        names = ("img", "img_ids", "txt", "txt_ids", "timesteps", "pooled", "guidance")
        with torch.inference_mode():
            y = model.forward_orig(*(given[name] for name in names), transformer_options={})
        formats = {getattr(module, "quant_format", None) for module in model.modules()} - {None}
        weight = model.single_blocks[0].linear2.weight.dequantize()
        save_file(
            {"y": y.contiguous(), "weight": weight.contiguous()},
            f"{file}.out",
            {"formats": " ".join(sorted(formats))},
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
