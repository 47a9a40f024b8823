"""The package as it ships, and the docs' claims that can be checked."""

import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest

import tpuctl
from tests.support import REPOSITORY
from tpuctl.commands.main import main
from tpuctl.spec.loading import load
from tpuctl.spec.settings import Settings

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def test_the_recipe_reference_is_current():
    writer = runpy.run_path(str(REPOSITORY / "docs/write_reference.py"))
    assert writer["PAGE"].read_text() == writer["reference"](), "Run `make docs`."


def test_the_docs_name_every_command_flag_setting_and_public_name():
    text = (REPOSITORY / "docs/commands.md").read_text()
    commands = [main.get_command(None, name) for name in main.list_commands(None)]
    commands += [inner for command in commands for inner in getattr(command, "commands", {}).values()]
    flags = {
        flag for command in commands for parameter in command.params for flag in parameter.opts if flag.startswith("--")
    }
    names = [*(command.name for command in commands), *flags, *Settings.model_fields, *tpuctl.__all__]
    assert [name for name in names if not re.search(rf"[`\s.\[]{name}\b", text)] == []


def test_the_docs_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^:)#]+)[)#]", page.read_text())]
    assert len(links) > 10
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_the_docs_recipes_are_valid(tmp_path):
    blocks = [block for page in PAGES for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL)]
    recipes = [block for block in blocks if re.search("^(slice|extends):", block, re.MULTILINE)]
    assert len(recipes) >= 4
    for recipe in recipes:
        (tmp_path / "recipe.yaml").write_text(recipe)
        load(tmp_path / "recipe.yaml")


@pytest.mark.slow
def test_a_wheel_of_what_the_dockerfile_copies_holds_every_file(tmp_path):
    context = tmp_path / "context"
    context.mkdir()
    copies = re.findall(
        r"^COPY (.+) /tmp/tpuctl/(.*)$", (REPOSITORY / "workloads/Dockerfile").read_text(), re.MULTILINE
    )
    for sources, target in copies:
        for source in (REPOSITORY / name for name in sources.split()):
            (shutil.copytree if source.is_dir() else shutil.copy)(source, context / target)
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "--wheel", "-o", tmp_path, context], check=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    folders = {
        "cli/tpuctl": "tpuctl",
        "workloads/tpuctl_workloads": "tpuctl_workloads",
        "recipes": "tpuctl_recipes",
        "templates": "tpuctl_templates",
    }
    for folder, package in folders.items():
        files = [file for file in (REPOSITORY / folder).rglob("*.*") if file.is_file() and file.suffix != ".pyc"]
        assert {f"{package}/{file.relative_to(REPOSITORY / folder)}" for file in files} <= packed
