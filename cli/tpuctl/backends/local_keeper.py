"""The detached process behind a local run: it starts the hosts, restarts them together, and records the end."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tpuctl.backends import processes
from tpuctl.backends.local import KEEPER_READY
from tpuctl.spec import causes
from tpuctl.spec.exit_codes import TERMINATED
from tpuctl.spec.host import WORKLOAD_MODULE, Host, jax_environment
from tpuctl.spec.recipe import Recipe
from tpuctl.store.attempts import Attempt
from tpuctl.store.places import place
from tpuctl.store.records import Ending, Failure
from tpuctl.store.run_folder import RunFolder

_POLL_SECONDS = 0.05
# After a crash or a hang nothing can be saved, so the hosts get only the time to write their logs.
_SECONDS_AFTER_A_CRASH = 10


class Keeper:
    def __init__(self, folder: RunFolder, recipe_file: Path) -> None:
        self._folder, self._recipe_file = folder, recipe_file
        self._recipe = Recipe.model_validate(folder.record.recipe)
        self._slice = self._recipe.slice.resolve()
        recipe_file.write_text(json.dumps(folder.record.recipe))
        self.stopping = threading.Event()

    def keep(self, on_start: Callable[[], None]) -> None:
        first, restarts_left = self._folder.record.first_attempt, self._recipe.cluster.restarts
        for number in itertools.count(first):
            attempt = self._folder.attempt(number)
            failure = self._run(attempt, on_start if number == first else lambda: None)
            restarts_left -= bool(failure and failure.kind != causes.PREEMPTED)
            if not failure or failure.fatal or restarts_left < 0 or self.stopping.is_set():
                break
        if failure and not self.stopping.is_set():
            attempt.end(Ending.of("failed", failure.cause))
        elif failure and not self._folder.stop_requested():
            fix = f"To go on: tpuctl resume {self._folder.name}"
            attempt.end(Ending.of("stopped", causes.Cause(causes.PREEMPTED, "It got SIGTERM, as at a shutdown.", fix)))
        else:
            attempt.end(Ending.of("stopped" if failure else "succeeded"))

    def _run(self, attempt: Attempt, on_start: Callable[[], None]) -> Failure | None:
        coordinator = f"127.0.0.1:{_free_port()}"
        hosts = [self._start_host(attempt.number, index, coordinator) for index in range(self._slice.total_hosts)]
        identities = [processes.identify(host.pid) for host in hosts]
        grace = self._recipe.cluster.grace_period
        try:
            attempt.record_start({"processes": [processes.identify(os.getpid()), *identities]})
            on_start()
            while None in (codes := [host.poll() for host in hosts]) and not any(codes):
                if self.stopping.wait(_POLL_SECONDS):
                    break
            # A supervisor that was killed has left no word of its own.
            for index, code in enumerate(codes):
                if code:
                    attempt.record_failure(_of_supervisor(index, 128 - code if code < 0 else code))
            if (first := attempt.first_failure()) and not first.leaves_time_to_save and not self._recipe.command:
                grace = min(grace, _SECONDS_AFTER_A_CRASH)
        finally:
            _end(hosts, identities, grace)
        if not any(host.returncode for host in hosts):
            return None
        return attempt.cause(len(hosts)) or _of_supervisor(0, TERMINATED)

    def _start_host(self, attempt: int, index: int, coordinator: str) -> subprocess.Popen[bytes]:
        slice_ = self._slice
        slice_index, host_in_slice = divmod(index, slice_.hosts)
        where = (slice_index, host_in_slice, slice_.hosts, slice_.total_hosts)
        record = self._folder.record
        launch = (record.resume, record.first_attempt)
        host = Host(
            str(self._recipe_file), self._folder.url, attempt - record.first_attempt, *where, coordinator, *launch
        )
        return subprocess.Popen(
            [sys.executable, "-P", "-m", WORKLOAD_MODULE],
            env=os.environ | jax_environment(slice_) | self._recipe.env | host.environment(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _of_supervisor(host: int, code: int) -> Failure:
    message = f"The supervisor of host {host} ended with status {code}."
    fix = "If nobody killed it, check the machine's memory and disk, and access to the run folder."
    kind = causes.PREEMPTED if code == TERMINATED else causes.VANISHED
    return Failure(host=host, exit_code=code, kind=kind, message=message, fix=fix)


def _end(hosts: list[subprocess.Popen[bytes]], identities: list[processes.Identity], grace: float) -> None:
    for host in hosts:
        host.terminate()
    deadline = time.monotonic() + grace
    while None in [host.poll() for host in hosts] and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    for host, identity in zip(hosts, identities, strict=True):
        processes.kill_session(identity)
        host.wait()


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _release_launcher() -> None:
    print(KEEPER_READY, flush=True)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(nowhere, stream.fileno())


def main(url: str) -> None:
    if os.fork():
        return  # The launcher waits for this process, and so leaves no zombie behind.
    with tempfile.TemporaryDirectory(prefix="tpuctl-") as scratch:
        keeper = Keeper(RunFolder(place(url)), Path(scratch, "recipe.json"))
        signal.signal(signal.SIGTERM, lambda *_: keeper.stopping.set())
        keeper.keep(_release_launcher)


if __name__ == "__main__":
    main(sys.argv[1])
