"""A run's state. The run folder has the last word; the backend is asked only while the folder has none."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

from pydantic import BaseModel

from tpuctl.backends.protocol import Observation, Unreachable, backend_named
from tpuctl.spec.errors import TpuctlError
from tpuctl.store.logs import LogLine
from tpuctl.store.output import Output
from tpuctl.store.records import Ending, Heartbeat, State, now
from tpuctl.store.run_folder import Attempt, RunFolder

# How long a run may go unheard, where no backend can vouch for it, before it counts as lost.
_SILENCE = timedelta(minutes=5)


class Status(BaseModel):
    run: str
    state: State
    step: int
    steps: int | None
    attempts: int
    reason: str | None
    fix: str | None
    failed_host: int | None
    phase: str | None
    loss: float | None
    tokens_per_second: float | None
    slice: str
    backend: str
    folder: str
    created: datetime
    updated: datetime | None

    @property
    def has_ended(self) -> bool:
        return self.state not in ("pending", "running")


def status_of(folder: RunFolder) -> Status:
    record = folder.record
    attempt = folder.last_attempt()
    seen = _from_folder(folder, attempt)
    if not seen:
        seen = _from_backend(folder)
        attempt = folder.last_attempt()  # It may have moved on, or ended, while the backend was asked.
        seen = _from_folder(folder, attempt) or _reconciled(folder, attempt, seen)
    beat = _latest_heartbeat(folder, attempt)
    failure = attempt.first_failure() if seen.state == "failed" else None
    slice_ = record.recipe["slice"]
    return Status(
        run=folder.name,
        state=seen.state,
        step=beat.step if beat else 0,
        steps=record.recipe.get("train", {}).get("steps"),
        attempts=max(attempt.number, seen.attempt) + 1,
        reason=seen.reason,
        fix=seen.fix,
        failed_host=failure.host if failure else None,
        phase=beat.phase if beat and seen.state == "running" else None,
        loss=beat and beat.loss,
        tokens_per_second=beat and beat.tokens_per_second,
        slice=slice_["type"] if slice_["count"] == 1 else f"{slice_['count']} × {slice_['type']}",
        backend=record.backend,
        folder=folder.url,
        created=record.created,
        updated=beat and beat.time,
    )


def statuses_in(output: Output) -> list[Status]:
    """Of every run, the newest first."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(status_of, output.runs()))


def keep_backend_logs(folder: RunFolder) -> None:
    """Copies the output of a program that wrote no logs of its own into the folder, before its pods go."""
    if folder.has_logs():
        return
    by_source: dict[tuple[int, int], list[LogLine]] = {}
    for line in backend_named(folder.record.backend).uncollected_logs(folder):
        by_source.setdefault((line.attempt, line.host), []).append(line)
    for source, lines in by_source.items():
        folder.write_whole_log(*source, lines)


def _from_folder(folder: RunFolder, attempt: Attempt) -> Observation | None:
    if ending := attempt.ending():
        return Observation(ending.state, ending.reason, ending.fix)
    return Observation("succeeded") if attempt.hosts_done() == folder.record.hosts else None


def _from_backend(folder: RunFolder) -> Observation:
    try:
        return backend_named(folder.record.backend).observe(folder)
    except Unreachable as error:
        attempt = folder.last_attempt()
        beat, failure = attempt.heartbeat(), attempt.first_failure()
        is_recent = now() - (beat.time if beat else folder.record.created) < _SILENCE
        is_over = folder.stop_requested() or (failure and failure.fatal)
        state: State = "lost" if is_over or not is_recent else "running" if beat else "pending"
        return Observation(state, f"Only its folder can be read. {error.message}", error.fix)


def _reconciled(folder: RunFolder, attempt: Attempt, seen: Observation) -> Observation:
    if seen.state in ("pending", "running"):
        before = folder.attempt(seen.attempt - 1).first_failure() if seen.attempt and not seen.reason else None
        return Observation(seen.state, f"Restarted. {before.message}", None, seen.attempt) if before else seen
    if seen.state == "lost":
        return _after_vanishing(folder, attempt, seen)
    last = folder.attempt(max(attempt.number, seen.attempt))
    if seen.state == "failed" and (failure := last.first_failure()):
        seen = Observation("failed", failure.message, failure.fix, seen.attempt)
    # Recorded, so that it outlasts the JobSet. Someone who may only read still gets the answer.
    with contextlib.suppress(TpuctlError):
        keep_backend_logs(folder)
        last.end(Ending(state=seen.state, reason=seen.reason, fix=seen.fix))
    return seen


def _after_vanishing(folder: RunFolder, attempt: Attempt, seen: Observation) -> Observation:
    if folder.stop_requested():
        return Observation("stopped")
    if failure := attempt.first_failure():
        out_of_restarts = attempt.number >= folder.record.recipe["cluster"]["restarts"] and not failure.was_told_to_stop
        if failure.fatal or out_of_restarts:
            return Observation("failed", failure.message, failure.fix)
    never_started = attempt.number == 0 and not attempt.has_started()
    if never_started and now() - folder.record.created < _SILENCE:
        return Observation("pending", "It is being launched.")
    return seen


def _latest_heartbeat(folder: RunFolder, attempt: Attempt) -> Heartbeat | None:
    """A new attempt knows its step only once it has restored; until then the one before it stands."""
    beat = attempt.heartbeat()
    if attempt.number and not (beat and (beat.step or beat.phase == "training")):
        earlier = folder.attempt(attempt.number - 1).heartbeat()
        return beat.model_copy(update={"step": earlier.step}) if beat and earlier else beat or earlier
    return beat
