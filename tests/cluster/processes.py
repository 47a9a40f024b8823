"""Starts servers that cannot outlive the process that started them, and waits for things."""

import contextlib
import socket
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import requests

from tests.cluster.tools import require

START_TIMEOUT = 120


def wait_for[T](predicate: Callable[[], T], timeout: float = 60, what: str = "the condition") -> T:
    """Polls until `predicate` returns something true, and returns that."""
    deadline = time.monotonic() + timeout
    pause = 0.05
    while not (value := predicate()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout:g} s for {what}; the last answer was {value!r}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
    return value


def free_ports(count: int) -> list[int]:
    # All are held at once, so that no two are the same.
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Server:
    """A child process, killed on leaving the `with` block. Start it from a thread that lives as long as it should."""

    def __init__(self, log: Path, *command: str | Path, cwd: Path | None = None) -> None:
        self.log = log
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                # The kernel kills it when the starting thread ends, so also when pytest gets SIGKILL.
                [require("setpriv", "util-linux"), "--pdeathsig", "KILL", *command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                # No proxy settings, kubeconfig or credentials of the user's.
                env={"PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"},
                start_new_session=True,
            )

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        # Its state is thrown away, so a graceful stop would only cost time.
        self.process.kill()
        self.process.wait()

    def wait_until_serving(self, url: str, certificate: Path | None = None) -> None:
        def serving() -> bool:
            if self.process.poll() is not None:
                raise ChildProcessError(f"It exited with status {self.process.returncode}.")
            with requests.Session() as session, contextlib.suppress(requests.RequestException):
                session.trust_env = False
                return session.get(url, verify=str(certificate) if certificate else True, timeout=5).ok
            return False

        try:
            wait_for(serving, START_TIMEOUT, url)
        except (ChildProcessError, TimeoutError) as error:
            tail = self.log.read_text(errors="replace")[-3000:]
            raise RuntimeError(f"{self.log.stem} did not start. {error} Its log ends:\n{tail}") from None
