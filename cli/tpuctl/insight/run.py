"""A run, as the commands and the Python API see it."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from tpuctl.backends.exporting import export_checkpoint
from tpuctl.backends.protocol import Unreachable, backend_named
from tpuctl.insight.log_follower import LogFollower, logs_stay_in_pods
from tpuctl.insight.profile import ProfileSummary, summarise_profile
from tpuctl.insight.status import Status, keep_backend_logs, status_of
from tpuctl.store.collect import PARTS, OnProgress, collect
from tpuctl.store.logs import LogLine
from tpuctl.store.records import Ending
from tpuctl.store.run_folder import RunFolder


class Run:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def __repr__(self) -> str:
        return f"Run({self.url!r})"

    @property
    def name(self) -> str:
        return self._folder.name

    @property
    def url(self) -> str:
        """The run folder's path or `gs://` URL."""
        return self._folder.url

    @property
    def recipe(self) -> dict[str, Any]:
        """As it was resolved at launch."""
        return self._folder.record.recipe

    @property
    def hosts(self) -> int:
        return self._folder.record.hosts

    def status(self) -> Status:
        return status_of(self._folder)

    def wait(self, timeout: float | None = None, on_status: Callable[[Status], None] | None = None) -> Status:
        """The status once the run has ended, or as it is when `timeout` seconds have passed."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            status = self.status()
            if on_status:
                on_status(status)
            if status.has_ended or time.monotonic() >= deadline:
                return status
            time.sleep(max(min(self._poll_seconds, deadline - time.monotonic()), 0))

    def stop(self) -> Status:
        """Returns once the run has stopped. One that has already ended stays as it is."""
        folder, status = self._folder, self.status()
        if status.has_ended and status.state != "lost":
            return status
        backend = backend_named(folder.record.backend)
        seen = backend.observe(folder)  # If it is out of reach, that is the answer, and the folder stays as it was.
        if status.state != "lost":
            folder.request_stop()
            with contextlib.suppress(Unreachable):
                if logs_stay_in_pods(folder):
                    keep_backend_logs(folder)
        backend.stop(folder)
        if self.status().state == "stopped":
            # A user's own command leaves no trace of its attempts in the folder.
            folder.attempt(max(seen.attempt, folder.last_attempt().number)).end(Ending(state="stopped"))
        return self.status()

    def logs(
        self, *, follow: bool = False, tail: int | None = None, attempt: int | None = None, host: int | None = None
    ) -> Iterator[LogLine]:
        """All hosts' lines in the order of their times. With `follow`, until the run ends."""
        follower = LogFollower(self._folder, attempt, host)
        while True:
            # The status is read first: what a run wrote before it ended is then sure to be there.
            has_ended = not follow or self.status().has_ended
            yield from follower.new_lines(tail)
            if has_ended:
                return
            tail = None
            time.sleep(self._poll_seconds)

    def results(self) -> dict[str, list[dict[str, Any]]]:
        """The rows of `train`, `eval` and `decode`. A step appears once, also after a restart."""
        return {task: self._folder.results(task) for task in ("train", "eval", "decode")}

    def checkpoints(self) -> list[dict[str, Any]]:
        checkpoints = self._folder.checkpoints
        return [
            {"step": step, "complete": complete, "bytes": sum(folder.files().values()), "path": folder.url}
            for step, complete in checkpoints.steps().items()
            for folder in [checkpoints[step].folder]
        ]

    def collect(
        self, destination: str | Path, only: Collection[str] = (), on_progress: OnProgress | None = None
    ) -> dict[str, Any]:
        """Copies the run folder, or `only` some of its parts, into a folder that can be opened as the run."""
        self.status()  # Records the end, if it has come, so that the copy has it.
        return collect(self._folder, destination, only or PARTS, on_progress)

    def profile(self, destination: str | Path | None = None) -> ProfileSummary:
        """Fetches the traces into `destination`, by default a cache, and sums up the newest."""
        return summarise_profile(self._folder, Path(destination) if destination else None)

    def export(
        self, destination: str | Path, *, step: int | None = None, dtype: str = "float32", adapter: bool = False
    ) -> dict[str, Any]:
        """Writes a checkpoint in Hugging Face's format. An adapter is merged in, or with `adapter` written for PEFT."""
        return export_checkpoint(self._folder.checkpoint(step), destination, dtype, adapter)

    @property
    def _poll_seconds(self) -> float:
        return 0.25 if self._folder.is_on_disk else 2.0
