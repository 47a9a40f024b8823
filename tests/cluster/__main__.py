"""Runs the test cluster until SIGINT or SIGTERM, for trying things by hand."""

import contextlib
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from tests.cluster import tools
from tests.cluster.cluster import start_cluster
from tests.cluster.gcs import start_gcs


def main() -> None:
    # SIGINT too, which a shell's background job starts out ignoring.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with (
        contextlib.suppress(KeyboardInterrupt),
        tempfile.TemporaryDirectory(prefix="test-cluster-") as folder,
        start_gcs(Path(folder)) as gcs,
        start_cluster(Path(folder), gcs) as cluster,
    ):
        cluster.add_tpu_pool("v5e-8", "tpu-v5-lite-podslice", "2x4", 1, 8, "ct5lp-hightpu-8t")
        env = cluster.env | {"TPUCTL_IMAGE": cluster.image, "TPUCTL_OUTPUT": f"gs://{gcs.new_bucket()}/runs"}
        for name, value in env.items():
            print(f"export {name}={shlex.quote(value)}")
        print(f'export PATH="$PATH":{shlex.quote(str(tools.cluster_program("kubectl").parent))}', flush=True)
        print(f"The cluster is up, with its logs in {folder}. Ctrl-C stops it.", file=sys.stderr)
        signal.pause()


if __name__ == "__main__":
    try:
        main()
    except tools.ToolError as error:
        sys.exit(str(error))
