"""The small JSON documents of a run folder. Readers ignore keys that they do not know."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from tpuctl.spec.exit_codes import TERMINATED

FORMAT = 1

type State = Literal["pending", "running", "succeeded", "failed", "stopped", "lost"]


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel):
    def encoded(self) -> bytes:
        return self.model_dump_json(indent=2).encode() + b"\n"


class RunRecord(Record):
    """run.json: written once, at launch."""

    format: int = FORMAT
    name: str
    created: datetime = Field(default_factory=now)
    recipe: dict[str, Any]
    hosts: int
    backend: str
    handle: dict[str, Any] = {}  # how the backend finds the run again
    image: str | None = None
    image_digest: str | None = None
    versions: dict[str, str] = {}
    git: dict[str, Any] | None = None


class Heartbeat(Record):
    """What a host is doing."""

    time: datetime = Field(default_factory=now)
    phase: str = "starting"
    step: int = 0
    loss: float | None = None
    tokens_per_second: float | None = None
    versions: dict[str, str] = {}


class Failure(Record):
    """Why a host's program ended badly."""

    time: datetime = Field(default_factory=now)
    host: int
    exit_code: int
    message: str
    fix: str = ""
    fatal: bool = False  # a restart would only repeat it

    @property
    def was_told_to_stop(self) -> bool:
        return self.exit_code == TERMINATED


class Ending(Record):
    """The run's last word."""

    time: datetime = Field(default_factory=now)
    state: State
    reason: str | None = None
    fix: str | None = None
