"""The first process of a host. It runs the program, and keeps what that cannot keep itself: its output and its end.

It never imports JAX, so it outlives a crash in native code or a kill for memory.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import IO

from pydantic import ValidationError

from tpuctl import __version__
from tpuctl.spec.errors import InputError, TpuctlError, dotted
from tpuctl.spec.exit_codes import TERMINATED, FatalExit
from tpuctl.spec.host import NAMESPACE, Host
from tpuctl.spec.names import jobset_name
from tpuctl.spec.recipe import Recipe
from tpuctl.store.logs import LogWriter
from tpuctl.store.places import place
from tpuctl.store.records import Failure, Heartbeat, RunRecord
from tpuctl.store.redaction import environment_redactor
from tpuctl.store.run_folder import Attempt, RunFolder

_PROGRAM = [sys.executable, "-P", "-m", "tpuctl_workloads.runtime.program"]
_DEFAULT_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8",
    "PYTHONFAULTHANDLER": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_LONGEST_LINE = 64 * 1024
_NOT_FOUND = 127


def main() -> int:
    # Until the program starts there is nothing to save. A container's first process would ignore the signal.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(TERMINATED))
    try:
        host = Host.from_environment()
    except KeyError as error:
        print(f"{error} is not set. This is tpuctl's workload; start it with `tpuctl launch`.", file=sys.stderr)
        return FatalExit.BAD_INPUT
    try:
        return _supervise(host, _read_recipe(host), RunFolder(place(host.run_folder)))
    except TpuctlError as error:
        # With no run folder to write to, this reaches the user as the pod's last words.
        print(error, file=sys.stderr)
        return FatalExit.BAD_INPUT if isinstance(error, InputError) else 1


def _read_recipe(host: Host) -> Recipe:
    try:
        return Recipe.model_validate_json(Path(host.recipe_file).read_bytes())
    except ValidationError as error:
        message = (
            f"This image has tpuctl {__version__}, which does not understand `{dotted(error.errors()[0]['loc'])}`."
        )
        raise InputError(message, "Build the image from the release that launches it.") from None


def _supervise(host: Host, recipe: Recipe, folder: RunFolder) -> int:
    attempt = folder.attempt(host.attempt)
    # The first write also proves, before anything slow, that the run folder takes writes.
    attempt.beat(host.index, Heartbeat(phase="running" if recipe.command else "starting"))
    if host.index == 0 and NAMESPACE in os.environ and not folder.exists():
        # A JobSet that came from `tpuctl render` and kubectl has no run.json yet.
        handle = {"namespace": os.environ[NAMESPACE], "jobset": jobset_name(folder.name, recipe.slice.resolve())}
        folder.claim(
            RunRecord(name=folder.name, recipe=recipe.as_data(), hosts=host.hosts, backend="kubernetes", handle=handle)
        )
    log = folder.log_writer(host.attempt, host.index)
    with log.flushing():
        code = _run(host, recipe, attempt, log)
    if code == 0:
        attempt.mark_done(host.index)
        return 0
    # A host that fails because another met a fatal error must not bring about a restart.
    first = attempt.first_failure()
    return first.exit_code if first and first.fatal else code


def _run(host: Host, recipe: Recipe, attempt: Attempt, log: LogWriter) -> int:
    command, redact = recipe.command or _PROGRAM, environment_redactor(recipe.secrets)
    try:
        program = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_DEFAULT_VARIABLES | dict(os.environ),
            encoding="utf-8",
            errors="replace",
            process_group=0,
        )
    except OSError as error:
        message = f"`{command[0]}` cannot be run: {error.strerror}."
        attempt.record_failure(
            Failure(host=host.index, exit_code=_NOT_FOUND, message=message, fix="Check `command`.", fatal=True)
        )
        return _NOT_FOUND
    told_to_stop = threading.Event()

    def pass_on(*_: object) -> None:
        told_to_stop.set()
        _signal_group(program.pid, signal.SIGTERM)

    signal.signal(signal.SIGTERM, pass_on)
    signal.signal(signal.SIGINT, pass_on)
    copying = threading.Thread(target=_copy_output, args=(program.stdout, log, redact), daemon=True)
    copying.start()
    status = program.wait()
    # A program that was told to stop has not finished its work, whatever it returns.
    code = TERMINATED if told_to_stop.is_set() and status <= 0 else 128 - status if status < 0 else status
    failure = _failure(host.index, code) if code else None
    _signal_group(program.pid, signal.SIGKILL)
    copying.join(timeout=5)
    if failure:
        attempt.record_failure(failure)
    return code


def _copy_output(output: IO[str], log: LogWriter, redact: Callable[[str], str]) -> None:
    while line := output.readline(_LONGEST_LINE):
        text = redact(line.removesuffix("\n"))
        log.log(text)
        sys.stdout.buffer.write(f"{text}\n".encode())
        sys.stdout.buffer.flush()


def _signal_group(group: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, number)


def _failure(host: int, code: int) -> Failure:
    message, fix = f"Host {host} exited with status {code}.", f"See the end of the log of host {host}."
    if code == TERMINATED:
        message, fix = f"Host {host} was told to stop (SIGTERM).", "Look for a preemption or an eviction."
    elif code == 128 + signal.SIGKILL:
        message, fix = f"Host {host} was killed (SIGKILL).", "If nobody killed it, the machine ran out of memory."
    elif code - 128 in signal.Signals:
        message = f"Host {host} died of {signal.Signals(code - 128).name}."
    return Failure(host=host, exit_code=code, message=message, fix=fix)
