"""The links, names and figures in the manual are those of the project."""

import dataclasses
import inspect
import re

import pytest
from manual import FENCE, MANUAL, ROOT, anchors, read

import qinductor
from qinductor import cli, layouts
from qinductor.options import OUTPUT_HEADS, UNNORMED_CONVOLUTIONS, Options


@pytest.mark.parametrize(
    "page", [*MANUAL, *ROOT.glob("C*.md"), *ROOT.glob("docs/*/*.md")], ids=lambda p: p.name
)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(read(target)))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", FENCE.sub("", read(page)))
    assert [link for link in links if not resolves(link)] == []


def test_the_programs_that_the_manual_names_exist():
    named = set(re.findall(r"\./dev (example|benchmark) (\w+)", "".join(map(read, MANUAL))))
    assert {("example", "ddpm"), ("benchmark", "flux")} <= named
    assert [name for kind, name in named if not (ROOT / f"{kind}s/{name}.py").exists()] == []


def test_the_pages_that_the_code_names_exist():
    files = [
        file for name in ("qinductor", "examples", "benchmarks") for file in ROOT.glob(f"{name}/**/*.py")
    ]
    named = set(re.findall(r"docs/[\w/-]+\.\w+", "".join(map(read, files))))
    assert {page for page in named if (ROOT / page).exists()} == named | {"docs/api.md"}


def test_the_readme_lists_every_page_and_has_no_figure_of_its_own():
    readme = read("README.md")
    assert [page.name for page in MANUAL[1:] if f"](docs/{page.name}) |" not in readme] == []
    figures = set(re.findall(r"([\d.]+) (?:ms|µs|s)\b", readme))
    assert len(figures) > 10
    assert figures <= set(re.findall(r"\d+(?:\.\d+)?", read("docs/benchmarks.md")))


def test_the_reference_gives_each_option_and_its_default():
    section = read("docs/api.md").partition("## Options")[2].partition("## Environment")[0]
    listed = dict(re.findall(r"^\| `(\w+)` \| (.*?) \|", section, re.MULTILINE))
    defaults = {field.name: f"`{field.default!r}`".replace("'", '"') for field in dataclasses.fields(Options)}
    for derived in ("disable", "pins", "inductor"):
        del defaults[derived]
    assert listed == defaults | {"skip": "Output heads"}
    assert [glob for glob in OUTPUT_HEADS if f"`{glob}`" not in section] == []
    assert [glob for glob in UNNORMED_CONVOLUTIONS if f"`{glob[2:]}`" not in read("docs/diffusers.md")] == []


def test_the_reference_has_each_public_name_argument_and_flag(capsys):
    public = [getattr(module, name) for module in (qinductor, qinductor.ops) for name in module.__all__]
    wanted = {*qinductor.__all__, *qinductor.ops.__all__, *vars(qinductor.report())}
    for each in public:
        if inspect.isfunction(each) or dataclasses.is_dataclass(each):
            wanted |= set(inspect.signature(each).parameters)
    wanted |= {name for name in vars(qinductor.SpikeSchedule) if not name.startswith("_")}
    for command in ("doctor", "inspect", "convert", "tune"):
        with pytest.raises(SystemExit):
            cli.main([command, "--help"])
        wanted |= {command, *re.findall(r"--[a-z][a-z-]+", capsys.readouterr().out)} - {"--help"}
    code = " ".join(re.findall(r"`(.*?)`", read("docs/api.md")))
    assert wanted - set(re.findall(r"[\w-]+", code)) == set()
    assert [name for name in layouts.names() if f"`{name}`" not in read("docs/formats.md")] == []
