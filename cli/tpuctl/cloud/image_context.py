"""What the image is built from: the installed tpuctl, laid out as in the repository, so one Dockerfile serves both."""

import hashlib
import json
from importlib import import_module
from pathlib import Path, PurePosixPath

from tpuctl import __version__

_FOLDERS = {
    "tpuctl": "cli/tpuctl",
    "tpuctl_recipes": "recipes",
    "tpuctl_templates": "templates",
    "tpuctl_workloads": "workloads/tpuctl_workloads",
}
DOCKERFILE = "workloads/Dockerfile"
_ENDINGS = (".py", ".typed", ".j2", ".yaml", ".jinja", ".jsonl")

type Context = dict[str, bytes]


def image_context() -> Context:
    context = {
        f"workloads/{name}": (_folder_of("tpuctl_image") / name).read_bytes()
        for name in ("Dockerfile", "requirements.txt")
    }
    packages = []
    for package, folder in _FOLDERS.items():
        root = _folder_of(package)
        names = [file.relative_to(root).as_posix() for file in sorted(root.rglob("*")) if file.suffix in _ENDINGS]
        context |= {f"{folder}/{name}": (root / name).read_bytes() for name in names}
        inits = (PurePosixPath(package, name) for name in names if name.endswith("__init__.py"))
        packages += [".".join(init.parts[:-1]) for init in inits]
    # A wheel keeps none of these three.
    return context | {"pyproject.toml": _project(packages).encode(), "README.md": b"", "LICENSE": b""}


def _folder_of(package: str) -> Path:
    return Path(next(iter(import_module(package).__path__)))


def _project(packages: list[str]) -> str:
    folders = ", ".join(f"{package} = {json.dumps(folder)}" for package, folder in _FOLDERS.items())
    return f"""\
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"
[project]
name = "tpuctl"
version = "{__version__}"
license = "Apache-2.0"
scripts = {{tpuctl = "tpuctl.__main__:run"}}
[tool.setuptools]
packages = {json.dumps(packages)}
package-dir = {{{folders}}}
package-data = {{"*" = {json.dumps([f"**/*{ending}" for ending in _ENDINGS])}}}
"""


def tag_of(context: Context, base: str | None) -> str:
    """The code's hash and then, if the base is not the Dockerfile's own, that name's."""
    described = json.dumps({name: hashlib.sha256(data).hexdigest() for name, data in context.items()}, sort_keys=True)
    tag = f"{__version__}-{hashlib.sha256(described.encode()).hexdigest()[:12]}"
    return f"{tag}-{hashlib.sha256(base.encode()).hexdigest()[:6]}" if base else tag


def write_context(context: Context, folder: Path) -> None:
    for name, data in context.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
