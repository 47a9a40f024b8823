"""What the project says of itself."""

import tomllib

import tpuctl
from tests.support import REPOSITORY


def test_the_program_and_the_package_have_one_version(cli):
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    assert project["version"] == tpuctl.__version__
    assert cli("--version").stdout == f"tpuctl, version {project['version']}\n"
