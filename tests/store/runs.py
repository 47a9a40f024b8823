"""Run folders made through the store, with no workload behind them."""

import socket

from tpuctl.spec.loading import load
from tpuctl.spec.resolution import resolved
from tpuctl.store.checkpoints import COMMIT_MARK
from tpuctl.store.records import RunRecord
from tpuctl.store.run_folder import RunFolder


def new_run(output, name="run", changes=(), **record):
    recipe = resolved(load("quickstart", changes))
    defaults = {
        "hosts": recipe.slice.resolve().total_hosts,
        "backend": "local",
        "handle": {"machine": socket.gethostname()},
    }
    folder = RunFolder(output / name)
    assert folder.claim(RunRecord(name=name, recipe=recipe.as_data(), **defaults | record))
    return folder


def add_checkpoint(folder, step, complete=True):
    (folder.checkpoints[step].folder / "params/data").write(b"weights")
    if complete:
        (folder.checkpoints[step].folder / COMMIT_MARK).write(b"")
