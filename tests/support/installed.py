"""Run the README's one line on a qinductor that is installed elsewhere. ``./dev wheel`` calls this."""

import re
import subprocess
import sys
from pathlib import Path

import torch

CHECKOUT = Path(__file__).resolve().parents[2]


def files(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


@torch.no_grad()
def main():
    model, x = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.GELU()), torch.randn(32, 1024)
    names = {"torch": torch, "model": model}
    exec(re.search(r"```python\n(.*)", (CHECKOUT / "README.md").read_text("utf-8"))[1], names)
    assert 0 < (names["model"](x) - model(x)).norm() / model(x).norm() < 0.03

    import qinductor

    assert [layer.scheme for layer in qinductor.report().layers] == ["int8"]
    package = Path(qinductor.__file__).parent
    assert CHECKOUT not in package.parents
    assert files(package) == files(CHECKOUT / "qinductor")
    subprocess.run([Path(sys.executable).with_name("qinductor"), "doctor"], check=True)


if __name__ == "__main__":
    main()
