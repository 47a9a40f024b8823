import json

import pytest

from tests.support import Cli


@pytest.fixture
def kube(tmp_path, cluster, bucket):
    """The command line, set up for a new namespace and bucket on the test cluster."""
    namespace = cluster.new_namespace()
    settings = {"OUTPUT": f"{bucket}/runs", "IMAGE": cluster.image, "NAMESPACE": namespace, "ON": "kubernetes"}
    with Cli(tmp_path, cluster.env | {f"TPUCTL_{name}": value for name, value in settings.items()}) as cli:
        cli.namespace = namespace
        cli.kubectl = lambda *arguments, **options: cluster.kubectl("-n", namespace, *arguments, **options)
        cli.create = lambda *objects: cli.kubectl("create", "-f", "-", input="\n".join(map(json.dumps, objects)))
        cli.pods = lambda: json.loads(cli.kubectl("get", "pods", "-o", "json"))["items"]
        yield cli


@pytest.fixture
def pool(cluster):
    names = []

    def add(name, *shape):
        cluster.add_tpu_pool(name, *shape)
        names.append(name)

    yield add
    for name in names:
        cluster.remove_pool(name)
