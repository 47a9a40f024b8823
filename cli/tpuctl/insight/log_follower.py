"""A run's log lines as they come: from its folder, or for a user's own command on a cluster, from its pods."""

import logging
import time

from tpuctl.backends.protocol import backend_named
from tpuctl.spec.errors import TpuctlError
from tpuctl.store.logs import LogLine, in_order
from tpuctl.store.run_folder import RunFolder

log = logging.getLogger(__name__)

# The backend is asked for a little more than the time since it was last asked, since clocks differ.
_OVERLAP_SECONDS = 30


def logs_stay_in_pods(folder: RunFolder) -> bool:
    """A user's own image has no supervisor of ours to write them to the folder."""
    return folder.record.backend != "local" and bool(folder.record.recipe.get("command"))


class LogFollower:
    def __init__(self, folder: RunFolder, attempt: int | None = None, host: int | None = None) -> None:
        self._folder, self._attempt, self._host = folder, attempt, host
        self._reader = folder.log_reader(attempt, host)
        self._newest: dict[tuple[int, int], str] = {}
        self._asked: float | None = None

    def new_lines(self, tail: int | None = None) -> list[LogLine]:
        """The lines that it has not returned before."""
        if not logs_stay_in_pods(self._folder):
            return self._reader.new_lines(tail)
        # At the run's end the pods' lines are copied into the folder, so their times tell which are new.
        lines = self._reader.new_lines(tail) if self._folder.has_logs() else self._from_pods()
        lines = in_order([line for line in lines if line.time > self._newest.get((line.attempt, line.host), "")])
        self._newest |= {(line.attempt, line.host): line.time for line in lines}
        return in_order(lines, tail)

    def _from_pods(self) -> list[LogLine]:
        started = time.monotonic()
        since = None if self._asked is None else round(started - self._asked) + _OVERLAP_SECONDS
        try:
            lines = backend_named(self._folder.record.backend).uncollected_logs(self._folder, since)
        except TpuctlError as error:
            log.warning("%s", error)
            return []
        self._asked = started
        return [line for line in lines if self._attempt in (None, line.attempt) and self._host in (None, line.host)]
