"""Where runs go and where they execute. Flags beat TPUCTL_* variables, which beat the settings file."""

import io
import os
from pathlib import Path
from typing import Annotated, Literal

import platformdirs
from pydantic import Field, ValidationError
from ruamel.yaml import YAML

from tpuctl.spec.cluster import DnsLabel
from tpuctl.spec.errors import InputError, RecipeError, suggest
from tpuctl.spec.fields import ANY_CASE, Count, Section, Text
from tpuctl.spec.recipe import ImageName
from tpuctl.spec.yaml_document import Reader

DEFAULT_OUTPUT = "runs"


class Settings(Section):
    output: Text | None = Field(None, description="The folder or `gs://` path that holds the runs. Default: `./runs`.")
    image: ImageName | None = Field(None, description="The workload's container image.")
    registry: Text | None = Field(None, description="Where `image build --push` puts it.")
    on: Annotated[Literal["local", "kubernetes"], ANY_CASE] | None = Field(
        None, description="The backend. Default: Kubernetes for TPU slices, this machine for the rest."
    )
    kube_context: Text | None = Field(None, description="A context of the kubeconfig. Default: its current one.")
    namespace: DnsLabel | None = Field(None, description="Default: that of the context.")
    chips_per_host: Count | None = Field(None, description="8 or 4: the host shape of your v5e-8 and v6e-8 pools.")

    @property
    def runs_location(self) -> str:
        return self.output or DEFAULT_OUTPUT


def settings_file() -> Path:
    return Path(os.environ.get("TPUCTL_SETTINGS") or platformdirs.user_config_path("tpuctl") / "settings.yaml")


def load_settings(**flags: str | Path | None) -> Settings:
    sources = {name: (value, f"{settings_file()}: {name}") for name, value in _read_file().items()}
    for name in Settings.model_fields:
        variable = f"TPUCTL_{name.upper()}"
        if flags.get(name) is not None:
            sources[name] = str(flags[name]), f"--{name}"
        elif os.environ.get(variable):
            sources[name] = os.environ[variable], variable
    try:
        return Settings.model_validate({name: value for name, (value, _) in sources.items()})
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        value, source = sources[name]
        if name not in Settings.model_fields:
            raise InputError(f"{source}: unknown setting.", suggest(name, Settings.model_fields)) from None
        raise InputError(f"{source}: `{value}` is not valid.", f"{error['msg']}.") from None


def save_settings(**values: str) -> None:
    """The file's other settings and its comments stay."""
    file, yaml, text = settings_file().resolve(), YAML(), io.StringIO()
    yaml.width = 1000
    try:
        document = (yaml.load(file.read_bytes()) if file.exists() else None) or {}
        spellings = {name.lower(): name for name in document}
        document.update({spellings.get(name, name): value for name, value in values.items()})
        yaml.dump(document, text)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.getvalue(), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}.", "Check its permissions.") from None


def _read_file() -> dict[str, object]:
    file, reader = settings_file(), Reader()
    try:
        document = reader.read(file.read_bytes(), str(file), str(file.parent)).plain() or {}
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.", "Check its permissions.") from None
    if reader.problems:
        raise RecipeError(*reader.problems)
    if not isinstance(document, dict):
        raise InputError(f"{file} is not a mapping of settings.", "Write `output: gs://BUCKET/runs`, say.")
    return {name.lower(): value for name, value in document.items()}
