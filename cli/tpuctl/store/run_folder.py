"""One run's folder. docs/run-folder.md describes the format."""

import json
import math
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from tpuctl.spec.errors import InputError, listed
from tpuctl.store.checkpoints import Checkpoint, Checkpoints
from tpuctl.store.journal import JournalReader, JournalWriter
from tpuctl.store.logs import LogLine, LogReader, LogWriter, write_whole_log
from tpuctl.store.places import DiskPlace, Place
from tpuctl.store.records import FORMAT, Ending, Failure, Heartbeat, Record, RunRecord

RUN_FILE = "run.json"
# The name of the event that spans each training step in a trace.
STEP_SPAN = "tpuctl_step"

type Task = Literal["train", "eval", "decode"]

_TASK_FOLDERS: dict[Task, str] = {"train": "metrics/train", "eval": "metrics/eval", "decode": "generated"}


class ResultWriter(JournalWriter):
    def add(self, **row: Any) -> None:
        # JSON has no NaN.
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in row.items()}
        self.append(json.dumps(finite))


class Attempt:
    """One start of all the hosts. Attempts count from 0."""

    def __init__(self, run: Place, number: int) -> None:
        self.number = number
        self._folder = run / f"attempts/{number:03}"

    def beat(self, host: int, heartbeat: Heartbeat) -> None:
        (self._folder / f"hosts/{host:03}.json").write(heartbeat.encoded())

    def heartbeat(self, host: int = 0) -> Heartbeat | None:
        return _read(self._folder / f"hosts/{host:03}.json", Heartbeat)

    def mark_done(self, host: int) -> None:
        (self._folder / f"done/{host:03}").write(b"")

    def hosts_done(self) -> int:
        return len((self._folder / "done").files())

    def record_failure(self, failure: Failure) -> None:
        """A host's first word stands: the program knows more than whatever saw it exit."""
        (self._folder / f"failures/{failure.host:03}.json").create(failure.encoded())

    def first_failure(self) -> Failure | None:
        """The likeliest cause: a fatal error, else the earliest. The others mostly follow from it."""
        folder = self._folder / "failures"
        failures = filter(None, (_read(folder / name, Failure) for name in folder.files()))
        return min(failures, key=lambda failure: (not failure.fatal, failure.time), default=None)

    def record_start(self, details: dict[str, Any]) -> None:
        """The backend has started it; `details` are the backend's own."""
        (self._folder / "start.json").write(json.dumps(details).encode())

    def start(self) -> dict[str, Any] | None:
        return (self._folder / "start.json").read_json()

    def has_started(self) -> bool:
        """A JobSet that kubectl applied has no record of its start, only heartbeats."""
        return self.start() is not None or self.heartbeat() is not None

    def end(self, ending: Ending) -> None:
        (self._folder / "end.json").create(ending.encoded())

    def ending(self) -> Ending | None:
        return _read(self._folder / "end.json", Ending)


class RunFolder:
    def __init__(self, root: Place) -> None:
        self.root = root
        self.checkpoints = Checkpoints(root / "checkpoints")

    @property
    def name(self) -> str:
        return self.root.name

    @property
    def url(self) -> str:
        return self.root.url

    @property
    def is_on_disk(self) -> bool:
        return isinstance(self.root, DiskPlace)

    def exists(self) -> bool:
        return (self.root / RUN_FILE).exists()

    @cached_property
    def record(self) -> RunRecord:
        document = (self.root / RUN_FILE).read_json()
        if isinstance(document, dict) and isinstance(document.get("format"), int) and document["format"] > FORMAT:
            raise InputError(f"A newer tpuctl wrote {self.url} (format {document['format']}).", "Upgrade tpuctl.")
        return _validated(document, self.root / RUN_FILE, RunRecord)

    def is_taken(self) -> bool:
        """By a run, or by anything else that a run could overwrite."""
        return self.exists() or self.root.exists() or bool(self.root.files())

    def claim(self, record: RunRecord) -> bool:
        """Makes this the run's folder. Of two launches, one gets True."""
        return (self.root / RUN_FILE).create(record.encoded())

    def release(self) -> None:
        """Undoes `claim`, for a run that never started."""
        self.root.delete_tree()

    def checkpoint(self, step: int | None = None) -> Checkpoint:
        """A complete one: that step's, or the newest."""
        steps = self.checkpoints.complete_steps()
        if not steps:
            raise InputError(
                f"The run {self.name} has no complete checkpoint.",
                "Wait for one, or name another run from `tpuctl list`.",
            )
        if step is not None and step not in steps:
            raise InputError(f"The run {self.name} has no complete checkpoint of step {step}.", f"Use {listed(steps)}.")
        return self.checkpoints[step or steps[-1]]

    def input(self, name: str) -> Place:
        return self.root / "inputs" / name

    def attempt(self, number: int) -> Attempt:
        return Attempt(self.root, number)

    def last_attempt(self) -> Attempt:
        numbers = [int(name) for name in (self.root / "attempts").folders() if name.isdecimal()]
        return self.attempt(max(numbers, default=0))

    def request_stop(self) -> None:
        (self.root / "stop").create(b"")

    def stop_requested(self) -> bool:
        return (self.root / "stop").exists()

    def log_writer(self, attempt: int, host: int) -> LogWriter:
        return LogWriter(self.root / "logs", attempt, host)

    def log_reader(self, attempt: int | None = None, host: int | None = None) -> LogReader:
        return LogReader(self.root / "logs", attempt, host)

    def has_logs(self) -> bool:
        return bool((self.root / "logs").folders())

    def write_whole_log(self, attempt: int, host: int, lines: list[LogLine]) -> None:
        write_whole_log(self.root / "logs", attempt, host, lines)

    def result_writer(self, task: Task, attempt: int) -> ResultWriter:
        return ResultWriter(self.root / _TASK_FOLDERS[task] / f"attempt-{attempt:03}", ".jsonl")

    def results(self, task: Task) -> list[dict[str, Any]]:
        """A row for each step or prompt. Where a restart did one again, the later attempt's stands."""
        key = "index" if task == "decode" else "step"
        rows = (json.loads(line) for _, line in JournalReader(self.root / _TASK_FOLDERS[task]).new_lines())
        by_key = {row[key]: row for row in rows}
        return [by_key[number] for number in sorted(by_key)]

    def tensorboard_file(self, name: str) -> Place:
        return self.root / "tensorboard" / name

    @property
    def profiles(self) -> Place:
        """What xprof calls the log directory."""
        return self.root / "profiles"

    def add_trace(self, attempt: int, first_step: int, host: int, source: Path) -> None:
        session = f"attempt-{attempt:03}-step-{first_step:08}"
        (self.profiles / f"plugins/profile/{session}/host-{host:03}.xplane.pb").upload(source)

    def traces(self) -> dict[str, dict[str, int]]:
        """For each session, oldest first, its files below `profiles` and their sizes."""
        sessions: dict[str, dict[str, int]] = {}
        for name, size in self.profiles.files().items():
            if name.endswith(".xplane.pb"):
                sessions.setdefault(Path(name).parent.name, {})[name] = size
        return sessions


def _read[R: Record](file: Place, kind: type[R]) -> R | None:
    document = file.read_json()
    return None if document is None else _validated(document, file, kind)


def _validated[R: Record](document: Any, file: Place, kind: type[R]) -> R:
    try:
        return kind.model_validate(document)
    except ValidationError:
        raise InputError(f"{file} is missing or damaged.", "Restore it from a copy of the run.") from None
