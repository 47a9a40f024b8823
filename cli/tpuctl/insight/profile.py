"""A first look at a run's trace, through xprof: the time of a step, and the ops that take most of it."""

import contextlib
import hashlib
import json
import os
import re
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import BaseModel

from tpuctl.backends.extras import require_extra
from tpuctl.spec.errors import TpuctlError
from tpuctl.store.collect import fetch_files
from tpuctl.store.run_folder import STEP_SPAN, RunFolder

TOP_OPS = 15
_DEVICE_PLANE = re.compile(r"/device:(TPU|GPU):\d+")
# On a CPU these ops span the ones that they run, which are in the trace too.
_CONTROL_FLOW = re.compile(r"(while|conditional|cond|call|closed_call)([._]|$)")


class Op(BaseModel):
    name: str
    seconds: float  # its own time in one step, on one device
    share: float  # of all ops' time
    source: str | None = None  # the JAX operation behind it, where the trace says


class ProfileSummary(BaseModel):
    steps: int
    step_seconds: float | None
    top_ops: list[Op]
    warnings: list[str]
    trace: str
    logdir: str = ""


def summarise_profile(folder: RunFolder, destination: Path | None) -> ProfileSummary:
    require_extra("profile", "`tpuctl profile`")
    sessions = folder.traces()
    if not sessions:
        profile = folder.record.recipe.get("profile")
        if not profile:
            raise TpuctlError(f"{folder.name} has no trace.", "Launch it with `profile: {start: 5, steps: 3}`.")
        last = profile["start"] + profile["steps"] - 1
        raise TpuctlError(
            f"{folder.name} has no trace: it has not come past step {last}.",
            "Wait; or if it has ended, launch it with a lower `profile.start`.",
        )
    # xprof writes its own files beside a trace, so it gets a copy even of a local one.
    identity = hashlib.sha256(f"{folder.url} {folder.record.created}".encode()).hexdigest()[:12]
    logdir = (
        destination or platformdirs.user_cache_path("tpuctl") / "profiles" / f"{folder.name}-{identity}"
    ).absolute()
    fetch_files(
        folder.profiles, {name: size for files in sessions.values() for name, size in files.items()}, logdir, reuse=True
    )
    newest = list(sessions.values())[-1]
    summary = summarise_trace(logdir / next(iter(newest)))
    summary.logdir = str(logdir)
    if len(newest) < folder.record.hosts:
        summary.warnings.append(f"Only {len(newest)} of {folder.record.hosts} hosts saved a trace.")
    return summary


def summarise_trace(trace: Path) -> ProfileSummary:
    """Of one host's trace."""
    from xprof.profile_data import ProfileData

    with _native_logs_hidden():
        try:
            planes = ProfileData.from_file(trace).planes
        except (RuntimeError, ValueError) as error:
            raise TpuctlError(f"xprof cannot read {trace}: {error}", "Delete that copy, and try again.") from None
        on_host = [
            event
            for plane in planes
            if plane.name.startswith("/host:")
            for line in plane.lines
            for event in line.events
        ]
        spans = [event.duration_ns / 1e9 for event in on_host if event.name == STEP_SPAN]
        devices = sum(bool(_DEVICE_PLANE.fullmatch(plane.name)) for plane in planes)
        seconds = _device_ops(trace, devices) if devices else _cpu_ops(on_host)
    warnings = []
    if not spans:
        warnings.append("The trace holds no whole training step.")
    if not seconds:
        warnings.append("The trace holds no op.")
    elif not devices:
        warnings.append("This is a trace of CPU devices: its times say nothing about a TPU.")
    ops = [
        Op(name=name, source=source, seconds=own / max(len(spans), 1), share=own / seconds.total())
        for (name, source), own in seconds.most_common(TOP_OPS)
    ]
    step_seconds = statistics.fmean(spans) if spans else None
    return ProfileSummary(steps=len(spans), step_seconds=step_seconds, top_ops=ops, warnings=warnings, trace=str(trace))


def _device_ops(trace: Path, devices: int) -> Any:
    from xprof.convert.raw_to_tool_data import xspace_to_tool_data

    table = json.loads(xspace_to_tool_data([str(trace)], "hlo_stats", {"use_saved_result": False})[0] or "{}")
    columns = [column["id"] for column in table.get("cols", [])]
    seconds: Any = Counter()
    for cells in table.get("rows", []):
        row: dict[str, Any] = {column: (cell or {}).get("v") for column, cell in zip(columns, cells["c"], strict=False)}
        if row["hlo_op_name"] != "IDLE":
            seconds[row["hlo_op_name"], row["tf_op_name"] or None] += row["total_self_time"] / 1e6 / devices
    return +seconds


def _cpu_ops(events: list[Any]) -> Any:
    """xprof's op tables are empty for a CPU trace, where ops are events on the host's threads."""
    seconds: Any = Counter()
    devices = set()
    for event in events:
        stats = dict(event.stats)
        if "hlo_op" in stats and not _CONTROL_FLOW.match(event.name):
            seconds[event.name, None] += event.duration_ns / 1e9
            devices.add(stats.get("device_ordinal"))
    return +Counter({op: total / len(devices) for op, total in seconds.items()})


@contextlib.contextmanager
def _native_logs_hidden() -> Iterator[None]:
    """xprof's C++ logs every stage to the process's stderr, and has no switch for it."""
    sys.stderr.flush()
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)
