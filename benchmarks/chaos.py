"""Injects seeded faults into real runs of two hosts, and holds their losses against an undisturbed run's.

    python -m benchmarks.chaos [--faults 50] [--seed 0]

Three in five faults go to JobSets on the test cluster, the rest to local runs.
"""

import argparse
import contextlib
import itertools
import os
import random
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from tests.chaos import FAULTS, ONLY_ON_A_CLUSTER, RunEnded, Victim, write_recipe
from tests.cluster.cluster import Cluster, start_cluster
from tests.cluster.gcs import start_gcs
from tests.support import Cli, losses

STEPS = 600
FAULTS_A_RUN = 10


def schedule(kinds: list[str], count: int, draws: random.Random) -> deque[str]:
    faults = list(itertools.islice(itertools.cycle(kinds), count))
    draws.shuffle(faults)
    return deque(faults)


def torment(cli: Cli, faults: deque[str], draws: random.Random, cluster: Cluster | None, calm: list[float]) -> int:
    """Starts runs until the faults are used up. Returns how many promises were broken."""
    broken = 0
    for number in itertools.count():
        if not faults:
            break
        name = f"{'jobset' if cluster else 'local'}-{number}"
        with Victim(cli, name, draws.randrange(2**32), cluster) as victim:
            with contextlib.suppress(RunEnded):
                for _ in range(min(FAULTS_A_RUN, len(faults))):
                    started = time.monotonic()
                    outcome, fault = victim.inject(faults[0]), faults.popleft()
                    is_wrong = outcome["named"] not in (None, victim.host) or (
                        fault == "eviction" and outcome["redone"]
                    )
                    broken += bool(is_wrong)
                    print(
                        f"{name:9} {fault:22} host {victim.host}  {time.monotonic() - started:4.0f} s  "
                        + "  ".join(f"{key} {value}" for key, value in outcome.items() if value is not None)
                        + "  WRONG" * bool(is_wrong),
                        flush=True,
                    )
            is_identical = victim.finish() == calm
        broken += not is_identical
        status = cli.json("status", name)
        verdict = "identical" if is_identical else "DIFFERENT"
        print(f"{name:9} finished in {status['attempts']} attempts; its {STEPS} losses are {verdict}", flush=True)
    return broken


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws, on_cluster = random.Random(options.seed), options.faults * 3 // 5
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gcs = stack.enter_context(start_gcs(scratch))
        os.environ |= gcs.env | {"TPUCTL_SETTINGS": str(scratch / "settings.yaml")}
        local = Cli(scratch, {"TPUCTL_OUTPUT": str(scratch / "runs"), "TPUCTL_ON": "local"})
        local("launch", write_recipe(local, STEPS), "--name", "calm", timeout=900)
        calm = losses(local.json("results", "calm"))
        kinds = [fault for fault in FAULTS if fault not in ONLY_ON_A_CLUSTER]
        broken = torment(local, schedule(kinds, options.faults - on_cluster, draws), draws, None, calm)

        cluster = stack.enter_context(start_cluster(scratch, gcs))
        settings = {"OUTPUT": f"gs://{gcs.new_bucket()}/runs", "IMAGE": cluster.gated_image, "ON": "kubernetes"}
        settings["NAMESPACE"] = cluster.new_namespace()
        kube = Cli(scratch, cluster.env | {f"TPUCTL_{name}": value for name, value in settings.items()})
        broken += torment(kube, schedule(list(FAULTS), on_cluster, draws), draws, cluster, calm)
    print(f"{options.faults} faults; {broken} promises broken.")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
