"""Runs the examples in the manual, and follows its links."""

import re
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
import typer

from cbs_jax.cli import app
from cbs_jax.cli.flags import resolve

ROOT = Path(__file__).parents[1]
each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


SLOW = "budget", "devices", "optimizers", "search"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=pytest.mark.slow if page.stem in SLOW else ())
        for page in each_page.args[1]
        if blocks(page, "python")
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch, optimised):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "tests/folders/format-1", "results")
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    assert "cbs" in namespace


@each_page
def test_commands_parse(page):
    commands = typer.main.get_command(app).commands
    lines = "".join(blocks(page, "(?:sh|bash|console)")).replace("\\\n", " ")
    for line in re.findall(r"cbs-jax ([^\n|>&]+)", lines):
        name, *arguments = shlex.split(line, comments=True)
        flags = commands[name].make_context(name, arguments).params
        if name in ("scan", "search", "estimate", "ramp", "ladder"):
            own = "study", "quiet", "as_json", "details"
            resolve(None, {k: v for k, v in flags.items() if k not in own})
    for block in blocks(page, "toml"):
        assert tomllib.loads(block).keys() <= {option.name for option in commands["scan"].params}


@each_page
def test_flags_in_the_text_exist(page):
    commands = typer.main.get_command(app).commands.values()
    options = [option for command in commands for option in command.params]
    flags = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    # The page on trainers shows `--api-key` as a flag of the reader's own script.
    assert set(re.findall(r"`(--[\w-]+)", page.read_text())) <= flags | {"--help", "--api-key"}


def anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_page_on_architecture_lists_the_package_in_the_order_of_its_layers():
    rows = re.findall(
        r"^\| ((?:`\w+(?:/|\.py)`,? )+)\|", (ROOT / "docs/architecture.md").read_text(), re.M
    )
    contracts = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    _, *layers = contracts["contracts"][0]["layers"]
    assert [" | ".join(re.findall(r"`(\w+)", row)) for row in rows] == layers
