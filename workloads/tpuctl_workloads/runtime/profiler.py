"""An xprof trace of the steps that the recipe's `profile` names."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import jax

from tpuctl.store.run_folder import STEP_SPAN
from tpuctl_workloads.runtime.job import Job

log = logging.getLogger(__name__)


def step_span(step: int) -> Any:
    """Steps are dispatched ahead, so a step's own time is the wait from the end of the one before to its own."""
    return jax.profiler.TraceAnnotation(STEP_SPAN, step=step)


class Profiler:
    def __init__(self, job: Job, drain: Callable[[], None]) -> None:
        self._job, self._drain = job, drain
        profile = job.recipe.profile
        self._steps = range(profile.start, profile.start + profile.steps) if profile else range(0)
        self._session: Any = None
        self._first_step = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._session:
            self._session.stop()

    def before(self, step: int) -> bool:
        """Starts or stops the trace, with no step in flight so that it holds whole steps. Says whether it did."""
        if (step in self._steps) == bool(self._session):
            return False
        self._drain()
        if self._session:
            self.stop()
        else:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # It slows the host, and floods the trace.
            self._session, self._first_step = jax.profiler.ProfileSession(profiler_options=options).start(), step
        return True

    def stop(self) -> None:
        session, self._session = self._session, None
        if not session:
            return
        self._job.reporter.phase("profiling")
        session.stop()
        host = self._job.host
        with tempfile.TemporaryDirectory() as folder:
            session.export_profile_data(folder)
            (trace,) = Path(folder).rglob("*.xplane.pb")
            self._job.folder.add_trace(host.attempt, self._first_step, host.index, trace)
        log.info("Saved the trace that starts at step %d.", self._first_step)
        self._job.reporter.phase("training")
