"""Times `tpuctl render` beside XPK's dry run, for the same slice.

Each is installed into an environment of its own, with its bytecode compiled, as pip would. Both run in a network
namespace with no route out, so this needs Linux.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

XPK = "xpk==1.16.0"
ROUNDS = 10
NO_NETWORK = ["unshare", "--map-root-user", "--net"]
XPK_DRY_RUN = (
    "workload create --dry-run --workload w --cluster c --project p --zone us-west4-a "
    "--tpu-type v5litepod-8 --docker-image example.com/i:1 --command true"
)
RENDER = "render gemma3-v5e8 --name w --set slice.chips_per_host=4 --image example.com/i:1 --output gs://b/runs"


def install(folder: Path, package: str) -> Path:
    uv = [sys.executable, "-m", "uv", "-q"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    options = ["--compile-bytecode", "--refresh-package", "tpuctl", "--python", str(folder / "bin/python")]
    subprocess.run([*uv, "pip", "install", *options, package], check=True)
    return folder / "bin" / folder.name


def run(program: Path, arguments: str, home: Path) -> tuple[float, str]:
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "NO_GCE_CHECK": "true"}
    started = time.perf_counter()
    command = [*NO_NETWORK, str(program), *arguments.split()]
    result = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, result.stdout


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        xpk, tpuctl = install(home / "xpk", XPK), install(home / "tpuctl", str(Path(__file__).resolve().parents[1]))
        run(xpk, "config set send-telemetry false", home)
        commands = {"xpk": (xpk, XPK_DRY_RUN), "tpuctl": (tpuctl, RENDER)}
        for name, command in commands.items():
            if "kind: JobSet" not in run(*command, home)[1]:  # This also warms the caches.
                sys.exit(f"{name} printed no JobSet.")
        # In turns, so that a busy moment costs both alike.
        rounds = [{name: run(*command, home)[0] for name, command in commands.items()} for _ in range(ROUNDS)]
    medians = {name: statistics.median(times[name] for times in rounds) for name in commands}
    for name, median in medians.items():
        times = [times[name] for times in rounds]
        print(f"{name:7} median {median:.3f} s, from {min(times):.3f} to {max(times):.3f}, in {ROUNDS} runs")
    print(f"tpuctl render is {medians['xpk'] / medians['tpuctl']:.1f} times as fast.")


if __name__ == "__main__":
    main()
