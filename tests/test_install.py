"""tpuctl as others get it: from a wheel or a git URL, in a fresh environment, with no checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from tests.support import REPOSITORY
from tpuctl import __version__
from tpuctl.backends import extras
from tpuctl.cloud.image_context import DOCKERFILE, image_context, tag_of, write_context
from tpuctl.spec.errors import TpuctlError

PACKAGES = {
    "cli/tpuctl": "tpuctl",
    "workloads/tpuctl_workloads": "tpuctl_workloads",
    "recipes": "tpuctl_recipes",
    "templates": "tpuctl_templates",
}
SHORT = ("train.steps=8", "train.sequence_length=32", "eval.steps=1", "decode.max_new_tokens=4")
SHORT += ("model.overrides.layers=1", "env.JAX_DISABLE_MOST_OPTIMIZATIONS=1")
# Keeps the context, which is its last argument.
DOCKER = '#!/bin/sh\ntest "$1" = build && for last; do :; done && cp -r "$last" context\n'


def run(*command, folder=None, status=0):
    """Installs take the pinned versions, which `make install` has left in uv's cache."""
    path = os.pathsep.join([str(folder or os.devnull), os.environ["PATH"], str(Path(sys.executable).parent)])
    env = os.environ | {"PATH": path, "UV_CONSTRAINT": str(REPOSITORY / "requirements-dev.txt"), "PYTHONPATH": ""}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=600)
    assert result.returncode == status, result.stdout + result.stderr
    return result


class Environment:
    def __init__(self, folder, requirement):
        self.folder, self.python = folder, folder / "env/bin/python"
        run("uv", "venv", "--python", sys.executable, folder / "env")
        self.install("uv", "pip", "install", "--python", self.python, requirement)

    def install(self, *command):
        """Borrows the libraries' bytecode, which would take longer to compile than all the rest. Python checks it."""
        run(*command, folder=self.folder)
        ours, (theirs,) = Path(sysconfig.get_path("purelib")), self.folder.glob("env/lib/*/site-packages")
        for folder, _, files in theirs.walk():
            compiled, own = ours / folder.relative_to(theirs) / "__pycache__", folder / "__pycache__"
            if files and compiled.is_dir() and not own.exists():
                own.mkdir()
                for file in compiled.iterdir():
                    (own / file.name).symlink_to(file)

    def tpuctl(self, *arguments, status=0):
        return run(self.python.with_name("tpuctl"), *arguments, folder=self.folder, status=status)

    def check_quickstart(self):
        self.tpuctl("launch", "quickstart", *(f"--set={change}" for change in SHORT))
        results = json.loads(self.tpuctl("results", "latest", "--json").stdout)
        assert [len(results[task]) for task in ("train", "eval", "decode")] == [8, 1, 2]
        assert results["train"][-1]["loss"] < results["train"][0]["loss"]


@pytest.fixture
def source(tmp_path):
    """The files that git would take, as they are now."""
    for name in run("git", "ls-files", "-z", "-co", "--exclude-standard", folder=REPOSITORY).stdout.split("\0"):
        if (REPOSITORY / name).is_file():
            (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, tmp_path / "source" / name)
    return tmp_path / "source"


def whole_wheel(project, source):
    """A wheel of the project, which must hold every file of the source's packages."""
    wanted = {
        f"{package}/{file.relative_to(source / folder)}"
        for folder, package in PACKAGES.items()
        for file in (source / folder).rglob("*")
        if file.is_file()
    }
    run("uv", "build", "--wheel", project)
    (wheel,) = project.glob("dist/*.whl")
    assert wanted - set(zipfile.ZipFile(wheel).namelist()) == set()
    return wheel


@pytest.mark.slow
def test_a_wheel_is_the_launcher_and_says_how_to_add_the_workload(source, tmp_path):
    # From only what docker takes of a checkout; the install from git has all of it.
    (project := tmp_path / "project").mkdir()
    for name in re.findall("^!(.+)", (source / ".dockerignore").read_text(), re.MULTILINE):
        (shutil.copytree if (source / name).is_dir() else shutil.copy)(source / name, project / name)
    installed = Environment(tmp_path, whole_wheel(project, source))
    shutil.rmtree(project)
    shutil.rmtree(source)
    names = {
        row["name"] for row in json.loads(run("uv", "pip", "list", "-p", installed.python, "--format=json").stdout)
    }
    assert "click" in names and not names & {"jax", "jaxlib", "libtpu", "flax"}
    assert __version__ in installed.tpuctl("--version").stdout
    assert "is valid" in installed.tpuctl("validate", "quickstart").stdout
    assert "It fits" in installed.tpuctl("plan", "gemma3-v5e8").stdout
    assert "kind: JobSet" in installed.tpuctl("render", "gemma3-v5e8").stdout

    (tmp_path / "docker").write_text(DOCKER)
    (tmp_path / "docker").chmod(0o755)
    assert installed.tpuctl("image", "build").stdout == f"localhost/tpuctl:{tag_of(image_context(), None)}\n"
    assert (tmp_path / "context" / DOCKERFILE).read_bytes() == (REPOSITORY / DOCKERFILE).read_bytes()

    refusal = installed.tpuctl("launch", "quickstart", status=1).stderr
    assert "needs the extra tpuctl[workload]" in refusal and not (tmp_path / "runs").exists()
    installed.install(*shlex.split(refusal.partition("Run: ")[2]))
    installed.check_quickstart()


@pytest.mark.slow
def test_an_install_from_a_git_url_runs_the_quickstart(source, tmp_path):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "All"]):
        run(*git, *arguments, folder=source)
    installed = Environment(tmp_path, f"tpuctl[workload] @ git+{source.as_uri()}")
    shutil.rmtree(source)
    installed.check_quickstart()


@pytest.mark.slow
def test_what_the_image_installs_holds_every_file(source, tmp_path):
    write_context(image_context(), tmp_path / "context")
    whole_wheel(tmp_path / "context", source)


def test_with_pip_the_fix_names_this_environments_own(monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: name == "pip")
    monkeypatch.setattr(sys, "executable", "/my env/python")
    with pytest.raises(TpuctlError) as error:
        extras.require_extra("profile", "This")
    assert error.value.fix == f"Run: '/my env/python' -m pip install 'tpuctl[profile]=={__version__}'"
