"""Do what ``docs/internals/extending.md`` says, in a copy of the package."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import qinductor

PACKAGE = Path(qinductor.__file__).parent
ROOT = Path(__file__).parents[1]
FILES_TOUCHED = {"An activation": 2, "A RoPE pattern": 1, "A checkpoint format": 1}


def snippets(title):
    """The code of a section, by what the first line of each block names."""
    page = (ROOT / "docs" / "internals" / "extending.md").read_text(encoding="utf-8")
    section = page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    return dict(re.findall(r"```python\n# (\S+)\n(.*?)```", section, re.DOTALL))


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    root = tmp_path_factory.mktemp("extended")
    shutil.copytree(PACKAGE, root / "qinductor")
    for title in FILES_TOUCHED:
        for name, code in snippets(title).items():
            if name != "check":
                with (root / name).open("a", encoding="utf-8") as file:
                    file.write(f"\n\n{code}")
    return root


def python(root, *arguments):
    """A process finds the package in its working folder first."""
    result = subprocess.run([sys.executable, *arguments], cwd=root, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("title", FILES_TOUCHED)
def test_the_files_are_few(title):
    assert len(snippets(title).keys() - {"check"}) == FILES_TOUCHED[title]


def test_every_check_passes(extended):
    checks = [snippets(title)["check"] for title in FILES_TOUCHED]
    python(extended, "-c", "\ntorch.compiler.reset()\n".join(checks))


@pytest.mark.slow
def test_the_new_activation_runs_in_a_kernel(extended):
    shutil.copytree(ROOT / "tests", extended / "tests")
    shutil.copy(ROOT / "pyproject.toml", extended)
    printed = python(extended, "-m", "pytest", "tests/templates/test_activations.py", "-k", "relu_squared")
    assert "1 passed" in printed
