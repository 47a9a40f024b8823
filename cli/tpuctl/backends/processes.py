"""Processes that outlive the one that started them, and so must be found again by their ids."""

import contextlib
import os

import psutil

# A process id with its start time, since ids are used again.
type Identity = tuple[int, float]

# The kernel's idea of a start time moves a little when the clock is set.
_CLOCK_SLACK_SECONDS = 2


def identify(pid: int) -> Identity:
    return pid, psutil.Process(pid).create_time()


def find(identity: Identity) -> psutil.Process | None:
    pid, started = identity
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        if abs(process.create_time() - started) < _CLOCK_SLACK_SECONDS and process.status() != psutil.STATUS_ZOMBIE:
            return process
    return None


def in_session(leader: Identity) -> list[psutil.Process]:
    """A host's supervisor leads a session, which holds its program even after the supervisor is gone."""
    if psutil.pid_exists(leader[0]) and not find(leader) and not _is_zombie(leader[0]):
        return []  # The id is another process's now, so the session is long over.
    members = []
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(process.pid) == leader[0] and not _is_zombie(process.pid):
                members.append(process)
    return members


def kill_session(leader: Identity) -> None:
    for process in in_session(leader):
        with contextlib.suppress(psutil.Error):
            process.kill()


def _is_zombie(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
