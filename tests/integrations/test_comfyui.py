"""Our files and nodes in a real ComfyUI. Set ``COMFYUI_HOME`` to one whose requirements are installed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import sqnr, without_interpreter
from models import comfyui_sized_flux as flux
from safetensors import safe_open
from safetensors.torch import save_file

import qinductor
from qinductor import cli
from qinductor.checkpoints.formats.comfy import FORMATS

pytestmark = pytest.mark.skipif("COMFYUI_HOME" not in os.environ, reason="needs COMFYUI_HOME")


@pytest.mark.parametrize(
    "file", ["comfyui_nodes.py", pytest.param("comfyui_dynamic.py", marks=pytest.mark.gpu)]
)
def test_the_nodes(file):
    """In a process of its own, because importing ComfyUI changes torch's settings."""
    subprocess.run(
        [sys.executable, "-m", "pytest", "-q", Path(__file__).parents[1] / "support" / file], check=True
    )


def test_comfyui_loads_what_save_and_convert_write(tmp_path):
    inputs = {
        "img": torch.randn(1, 16, 64),
        "txt": torch.randn(1, 8, 256),
        "pooled": torch.randn(1, 768),
        "timesteps": torch.tensor([0.5]),
        "guidance": torch.tensor([3.5]),
        "img_ids": torch.randint(4, (1, 16, 3)).float(),
        "txt_ids": torch.zeros(1, 8, 3),
    }
    save_file(inputs, tmp_path / "inputs.sft")
    qinductor.save(flux(), tmp_path / "float.safetensors")
    files = {tmp_path / f"{scheme}.safetensors": scheme for scheme in FORMATS if scheme != "w6a8_int8"}
    for file, scheme in files.items():
        assert (
            cli.main(
                [
                    "convert",
                    str(tmp_path / "float.safetensors"),
                    str(file),
                    "--scheme",
                    scheme,
                    "--min-features",
                    "0",
                ]
            )
            == 0
        )
    for scheme in ("int8", "mxfp8", "convrot_w4a4", "asym_w4a8_int8"):
        file = tmp_path / f"saved_{scheme}.safetensors"
        qinductor.save(qinductor.quantize_(flux(), scheme=scheme, min_features=0), file)
        files[file] = "int8_tensorwise" if scheme == "int8" else scheme

    script = Path(__file__).parents[1] / "support" / "comfyui.py"
    subprocess.run(
        [sys.executable, script, os.environ["COMFYUI_HOME"], tmp_path / "inputs.sft", *files],
        env=without_interpreter(),
        check=True,
    )
    img, txt, pooled, timesteps, guidance, img_ids, txt_ids = inputs.values()
    for file, scheme in files.items():
        ours = qinductor.load_(flux(), file)
        y = ours(img, txt, pooled, timesteps, img_ids[0], txt_ids[0], guidance).sample
        with safe_open(f"{file}.out", "pt") as theirs:
            assert theirs.metadata()["formats"] == scheme
            assert (
                sqnr(ours.single_transformer_blocks[0].proj_out.weight.clone(), theirs.get_tensor("weight"))
                > 100
            )
            # In the integer formats ComfyUI rounds each layer's input as well, in one of them to 4 bits.
            assert sqnr(y, theirs.get_tensor("y")) > (15 if scheme == "convrot_w4a4" else 35)
