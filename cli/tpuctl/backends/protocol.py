"""What every backend does."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from tpuctl.spec.causes import Cause
from tpuctl.spec.errors import InputError, TpuctlError
from tpuctl.spec.recipe import Recipe
from tpuctl.spec.settings import TPU_VM, Settings
from tpuctl.store.logs import LogLine
from tpuctl.store.records import State
from tpuctl.store.run_folder import RunFolder


class Unreachable(TpuctlError):
    """The backend cannot be asked from here, or not now."""


@dataclass(frozen=True)
class Observation:
    """What a backend sees of a run. `lost` means that it sees nothing."""

    state: State
    cause: Cause | None = None
    attempt: int = 0


@dataclass(frozen=True)
class Placement:
    """A run as a backend would start it."""

    recipe: Recipe  # resolved
    handle: dict[str, Any]
    image: str | None = None
    log_image: str | None = None


class Backend(Protocol):
    name: str
    sees_local_files: bool

    def place(self, recipe: Recipe, folder: RunFolder, settings: Settings, resume: int = 0) -> Placement:
        """Raises if the run could not start. Changes nothing."""

    def start(self, folder: RunFolder) -> None:
        """Starts what the folder's record describes."""

    def observe(self, folder: RunFolder) -> Observation: ...

    def stop(self, folder: RunFolder) -> None:
        """Gives the hosts time to save, and returns once nothing of the run is left."""

    def reaching(self, folder: RunFolder, port: int, local_port: int = 0) -> AbstractContextManager[str]:
        """A URL by which this machine reaches that port of host 0, for as long as the block runs."""

    def secret(self, folder: RunFolder, name: str) -> str | None:
        """The value of one of the recipe's `secrets`, if this user may read it."""

    def uncollected_logs(self, folder: RunFolder, since_seconds: int | None = None) -> list[LogLine]:
        """Output that the backend holds, for programs that do not write to the run folder themselves."""


def backend_named(name: str) -> Backend:
    if name == "local":
        from tpuctl.backends.local import LocalBackend

        return LocalBackend()
    if name == "kubernetes":
        from tpuctl.backends.kubernetes import KubernetesBackend

        return KubernetesBackend()
    if name == TPU_VM:
        from tpuctl.backends.tpu_vm import TpuVmBackend

        return TpuVmBackend()
    raise InputError(f"This tpuctl has no backend `{name}`.", "Upgrade tpuctl.")
