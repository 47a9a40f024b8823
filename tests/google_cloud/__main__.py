"""Runs an empty project until SIGINT or SIGTERM, for trying the set-up commands by hand."""

import contextlib
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path

from tests.cluster import tools
from tests.cluster.cluster import start_cluster
from tests.cluster.gcs import start_gcs
from tests.google_cloud.cloud import Cloud
from tests.google_cloud.machines import Machines
from tests.google_cloud.tpu import HOSTS, ZONE


def main():
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="test-cloud-")))
        gcs = stack.enter_context(start_gcs(folder))
        cloud = stack.enter_context(Cloud(folder, gcs))
        cloud.use_kubernetes(stack.enter_context(start_cluster(folder, gcs, is_bare=True)))
        cloud.tpu.machines = Machines(cloud, folder / "machines")
        own = {"TPUCTL_SETTINGS": folder / "settings.yaml", "KUBECONFIG": folder / "kubeconfig"}
        path = [cloud.programs, tools.cluster_program("kubectl").parent]
        for name, value in (cloud.env | own).items():
            print(f"export {name}={shlex.quote(str(value))}")
        print(f'export PATH={shlex.quote(os.pathsep.join(map(str, path)))}:"$PATH"', flush=True)
        print(f"The project is up. {ZONE} offers {', '.join(HOSTS)}. Ctrl-C stops it.", file=sys.stderr)
        signal.pause()


if __name__ == "__main__":
    main()
