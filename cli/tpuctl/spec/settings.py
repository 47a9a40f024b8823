"""Where runs go and where they execute. Flags beat TPUCTL_* variables, which beat a context, then the file's top."""

import contextlib
import io
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import platformdirs
from pydantic import AfterValidator, Field, ValidationError
from ruamel.yaml import YAML

from tpuctl.spec.cluster import DnsLabel, DnsName
from tpuctl.spec.errors import InputError, RecipeError, suggest
from tpuctl.spec.fields import ANY_CASE, Count, Section, Text, mistake
from tpuctl.spec.recipe import ImageName
from tpuctl.spec.yaml_document import Reader

DEFAULT_OUTPUT = "runs"
CONTEXT_VARIABLE = "TPUCTL_CONTEXT"
TPU_VM = "tpu-vm"
# What a run on TPU VMs remembers; and what fills a recipe's `cluster` keys of the same names.
VM_SETTINGS = ("project", "zone", "network", "subnetwork", "machine_account", "vm_runtime")
RECIPE_DEFAULTS = ("queue", "service_account")

BackendName = Literal["local", "kubernetes", "tpu-vm"]
BACKENDS: tuple[str, ...] = get_args(BackendName)


def _like(pattern: str, what: str) -> AfterValidator:
    def check(value: str) -> str:
        if not re.fullmatch(pattern, value):
            raise mistake("It must be", what)
        return value

    return AfterValidator(check)


_REGION = r"[a-z]+-[a-z]+\d+"
Project = Annotated[
    str, ANY_CASE, _like(r"([a-z0-9.-]+:)?[a-z][a-z0-9-]{4,28}[a-z0-9]", "a project's id, not its name")
]
Zone = Annotated[str, ANY_CASE, _like(rf"{_REGION}-[a-z0-9]+", "a zone, such as us-east5-a")]
Location = Annotated[str, ANY_CASE, _like(rf"{_REGION}(-[a-z0-9]+)?", "a region or a zone, such as us-east5")]
GkeName = Annotated[
    str, ANY_CASE, _like(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?", "up to 40 letters, digits and hyphens, a letter first")
]
Account = Annotated[str, ANY_CASE, _like(r"[\w.-]+@[\w.-]+", "a service account's address")]


class Settings(Section):
    output: Text | None = Field(None, description="The folder or `gs://` path that holds the runs. Default: `./runs`.")
    image: ImageName | None = Field(None, description="The workload's container image. A recipe's `image` wins.")
    registry: Text | None = Field(None, description="Where `image build --push` puts it.")
    on: Annotated[BackendName, ANY_CASE] | None = Field(
        None, description="The backend. Default: Kubernetes for TPU slices, this machine for the rest."
    )
    tpus_on: Annotated[Literal["kubernetes", "tpu-vm"], ANY_CASE] | None = Field(
        None, description="The backend for TPU slices alone, where `on` is not set."
    )
    project: Project | None = Field(None, description="The Google Cloud project's id.")
    zone: Zone | None = Field(None, description="Where TPUs are asked for.")
    cluster: GkeName | None = Field(None, description="The GKE cluster's name.")
    location: Location | None = Field(None, description="The cluster's region or zone. Default: the zone's region.")
    network: Text | None = Field(None, description="The VPC of new clusters and TPU VMs. Default: `default`.")
    subnetwork: Text | None = Field(None, description="Their subnetwork. Default: the network's in that region.")
    machine_account: Account | None = Field(
        None, description="The Google service account of new nodes and TPU VMs. Default: Compute Engine's."
    )
    vm_runtime: Text | None = Field(None, description="The software of TPU VMs. Default: by the generation.")
    kube_context: Text | None = Field(None, description="A context of the kubeconfig. Default: its current one.")
    namespace: Annotated[DnsLabel, ANY_CASE] | None = Field(
        None, description="For recipes that name none. Default: the kubeconfig's."
    )
    queue: Annotated[DnsName, ANY_CASE] | None = Field(
        None, description="The Kueue LocalQueue, for recipes that name none."
    )
    service_account: Annotated[DnsName, ANY_CASE] | None = Field(
        None, description="The pods' account, for recipes that name none."
    )
    chips_per_host: Count | None = Field(None, description="8 or 4: the host shape of your v5e-8 and v6e-8 pools.")

    @property
    def runs_location(self) -> str:
        return self.output or DEFAULT_OUTPUT

    def required(self, name: str) -> str:
        if not (value := getattr(self, name)):
            raise InputError(f"No {name} is set.", f"Run `tpuctl init`, or set TPUCTL_{name.upper()}.")
        return str(value)


def region_of(location: str) -> str:
    return "-".join(location.split("-")[:2])


def settings_file() -> Path:
    return Path(os.environ.get("TPUCTL_SETTINGS") or platformdirs.user_config_path("tpuctl") / "settings.yaml")


def contexts() -> tuple[str | None, dict[str, dict[str, Any]]]:
    """The one in use, and what each sets."""
    document = _read_file()
    return _context_in(document), document["contexts"]


def load_settings(context_may_be_new: bool = False, /, **flags: str | Path | None) -> Settings:
    document, file = _read_file(), settings_file()
    context, named = _context_in(document), document.pop("contexts")
    document.pop("context", None)
    if context and context not in named and not context_may_be_new:
        fix = f"To make it: tpuctl init --context {context}"
        raise InputError(f"{file} has no context `{context}`.", suggest(context, named, fix))
    sources = {name: (value, f"{file}: {name}") for name, value in document.items()}
    sources |= {name: (value, f"{file}: contexts.{context}.{name}") for name, value in named.get(context, {}).items()}
    for name in Settings.model_fields:
        variable = f"TPUCTL_{name.upper()}"
        if flags.get(name) is not None:
            sources[name] = str(flags[name]), f"--{name.replace('_', '-')}"
        elif os.environ.get(variable):
            sources[name] = os.environ[variable], variable
    return checked_settings(sources)


def checked_settings(sources: dict[str, tuple[Any, str]]) -> Settings:
    """From each setting's value, and where that was written."""
    try:
        return Settings.model_validate({name: value for name, (value, _) in sources.items()})
    except ValidationError as failure:
        error = failure.errors()[0]
        name = str(error["loc"][0])
        value, source = sources[name]
        if name not in Settings.model_fields:
            raise InputError(f"{source}: unknown setting.", suggest(name, Settings.model_fields)) from None
        raise InputError(f"{source}: `{value}` is not valid.", f"{error['msg']}.") from None


def save_settings(makes_current: bool = False, /, **values: str | int | None) -> None:
    """Into the context in use, if there is one; None removes a setting. The rest and the comments stay."""
    save_in_context(_context_in(_read_file()), makes_current, values)


def save_in_context(context: str | None, makes_current: bool, values: Mapping[str, str | int | None]) -> None:
    with _editing() as document:
        section = document
        if context and makes_current:
            document[_spelling(document, "context")] = context
        for name in ("contexts", context) if context else ():
            key = _spelling(section, name)
            section[key] = section.get(key) or {}
            section = section[key]
        for name, value in values.items():
            if value is None:
                section.pop(_spelling(section, name), None)
            else:
                section[_spelling(section, name)] = value


def remove_context(context: str) -> None:
    """If it was the current one, none is."""
    if context not in (named := _read_file()["contexts"]):
        fix = suggest(context, named, "`tpuctl context` lists them.")
        raise InputError(f"{settings_file()} has no context `{context}`.", fix)
    with _editing() as document:
        section, current = document[_spelling(document, "contexts")], _spelling(document, "context")
        del section[_spelling(section, context)]
        if str(document.get(current)).strip().lower() == context:
            del document[current]


@contextlib.contextmanager
def _editing() -> Iterator[dict[Any, Any]]:
    file, yaml, text = settings_file().resolve(), YAML(), io.StringIO()
    yaml.width = 1000
    try:
        yield (document := (yaml.load(file.read_bytes()) if file.exists() else None) or {})
        yaml.dump(document, text)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.getvalue().replace("\r", ""), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{file} cannot be written: {error.strerror}.", "Check its permissions.") from None


def _spelling(section: dict[Any, Any], name: str) -> Any:
    return next((key for key in section if str(key).lower() == name), name)


def _context_in(document: dict[str, Any]) -> str | None:
    return str(os.environ.get(CONTEXT_VARIABLE) or document.get("context") or "").strip().lower() or None


def _read_file() -> dict[str, Any]:
    file, reader = settings_file(), Reader()
    try:
        document = reader.read(file.read_bytes(), str(file), str(file.parent)).plain()
    except FileNotFoundError:
        document = None
    except OSError as error:
        raise InputError(f"{file} cannot be read: {error.strerror}.", "Check its permissions.") from None
    if reader.problems:
        raise RecipeError(*reader.problems)
    document = _mapping(document, str(file), "output: gs://BUCKET/runs")
    named = _mapping(document.get("contexts"), f"{file}: contexts", "NAME: {zone: us-east5-a}")
    return document | {
        "contexts": {n: _mapping(v, f"{file}: contexts.{n}", "zone: us-east5-a") for n, v in named.items()}
    }


def _mapping(value: Any, where: str, example: str) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise InputError(f"{where} is not a mapping of settings.", f"Write `{example}`, say.")
    return {str(name).lower(): each for name, each in (value or {}).items()}
