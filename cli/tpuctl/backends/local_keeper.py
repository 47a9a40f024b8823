"""The detached process behind a local run: it starts the hosts, restarts them together, and records the end."""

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
from tpuctl.backends.local import GRACE_SECONDS, KEEPER_READY
from tpuctl.spec.host import WORKLOAD_MODULE, Host, jax_environment
from tpuctl.spec.recipe import Recipe
from tpuctl.store.places import place
from tpuctl.store.records import Ending, Failure
from tpuctl.store.run_folder import Attempt, RunFolder

_POLL_SECONDS = 0.05


class Keeper:
    def __init__(self, folder: RunFolder, recipe_file: Path) -> None:
        self._folder, self._recipe_file = folder, recipe_file
        self._recipe = Recipe.model_validate(folder.record.recipe)
        self._slice = self._recipe.slice.resolve()
        recipe_file.write_text(json.dumps(folder.record.recipe))
        self.stopping = threading.Event()

    def keep(self, on_start: Callable[[], None]) -> None:
        for number in range(self._recipe.cluster.restarts + 1):
            attempt = self._folder.attempt(number)
            failure = self._run(attempt, on_start if number == 0 else lambda: None)
            if not failure or failure.fatal or self.stopping.is_set():
                break
        if not failure:
            attempt.end(Ending(state="succeeded"))
        elif self.stopping.is_set():
            attempt.end(Ending(state="stopped"))
        else:
            attempt.end(Ending(state="failed", reason=failure.message, fix=failure.fix))

    def _run(self, attempt: Attempt, on_start: Callable[[], None]) -> Failure | None:
        coordinator = f"127.0.0.1:{_free_port()}"
        hosts = [self._start_host(attempt.number, index, coordinator) for index in range(self._slice.total_hosts)]
        identities = [processes.identify(host.pid) for host in hosts]
        try:
            attempt.record_start({"processes": [processes.identify(os.getpid()), *identities]})
            on_start()
            while None in (codes := [host.poll() for host in hosts]) and not any(codes):
                if self.stopping.wait(_POLL_SECONDS):
                    break
            # A supervisor that was killed has left no word of its own.
            for index, code in enumerate(codes):
                if code:
                    message = f"The supervisor of host {index} ended with status {128 - code if code < 0 else code}."
                    fix = "If nobody killed it, check the machine's memory and disk, and access to the run folder."
                    attempt.record_failure(Failure(host=index, exit_code=abs(code), message=message, fix=fix))
        finally:
            _end(hosts, identities)
        if not any(host.returncode for host in hosts):
            return None
        return attempt.first_failure() or Failure(
            host=0, exit_code=1, message="The hosts were stopped as they started."
        )

    def _start_host(self, attempt: int, index: int, coordinator: str) -> subprocess.Popen[bytes]:
        slice_ = self._slice
        slice_index, host_in_slice = divmod(index, slice_.hosts)
        where = (slice_index, host_in_slice, slice_.hosts, slice_.total_hosts)
        host = Host(str(self._recipe_file), self._folder.url, attempt, *where, coordinator)
        return subprocess.Popen(
            [sys.executable, "-P", "-m", WORKLOAD_MODULE],
            env=os.environ | jax_environment(slice_) | self._recipe.env | host.environment(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )


def _end(hosts: list[subprocess.Popen[bytes]], identities: list[processes.Identity]) -> None:
    for host in hosts:
        host.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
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
