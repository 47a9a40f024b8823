"""`tpuctl doctor` on the test cluster, with a registry of the test's own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml


@pytest.fixture
def registry():
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response({"/v2/team/w/manifests/1": 200, "/v2/closed/manifests/latest": 401}.get(self.path, 404))
            self.send_header("Docker-Content-Digest", "sha256:0")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def checks(cli, *arguments, status=0):
    return {check["name"]: check for check in cli.json("doctor", *arguments, status=status)["checks"]}


def test_with_nothing_set_up_each_failure_has_its_fix(cli):
    found = checks(cli, status=1)
    assert {name: check["verdict"] for name, check in found.items()} == dict.fromkeys(
        ("bucket", "image", "cluster"), "failed"
    )
    assert "image build --push" in found["image"]["fix"] and "get-credentials" in cli("doctor", status=1).stdout


@pytest.mark.parametrize(("name", "verdict"), [("team/w:1", "ok"), ("team/w:2", "failed"), ("closed", "warning")])
def test_the_registry_is_asked_for_the_image(cli, registry, name, verdict):
    assert checks(cli, f"--image={registry}/{name}", status=1)["image"]["verdict"] == verdict


@pytest.mark.cluster
def test_pools_versions_and_permissions_are_checked_and_the_fix_works(kube, pool, cluster, registry):
    kube.env["TPUCTL_IMAGE"] = f"{registry}/team/w:1"
    recipe = ("gpt3-6b-v6e8", "--set=slice=v5p-16")
    found = checks(kube, *recipe)
    assert [found[name]["verdict"] for name in ("bucket", "cluster", "permissions")] == ["ok"] * 3
    assert found["node pools"]["fix"] == "tpuctl cluster add-pool v5p-16"
    pool("doctored", "tpu-v5p-slice", "2x2x2", 2, 4, "ct5p-hightpu-4t")
    found = checks(kube, *recipe)
    assert found["node pools"]["verdict"] == "ok" and "GKE_METADATA" in found["Workload Identity"]["fix"]
    assert checks(kube, *recipe, "--set=cluster.capacity=spot")["node pools"]["verdict"] == "warning"

    if "jobset-system" not in cluster.kubectl("get", "namespaces"):
        cluster.kubectl("create", "namespace", "jobset-system")
    deployment = ("-n", "jobset-system", "deployment", "jobset-controller-manager")
    cluster.kubectl(*deployment[:2], "create", *deployment[2:], "--replicas=0", "--image=example.com/jobset:v0.8.0")
    assert "v0.8.0 is older" in checks(kube, status=1)["JobSet"]["message"]
    cluster.kubectl(*deployment[:2], "delete", *deployment[2:])

    kube.kubectl("create", "serviceaccount", "newcomer")
    config = yaml.safe_load(cluster.kubeconfig.read_text())
    config["users"][0]["user"] = {"token": kube.kubectl("create", "token", "newcomer").strip()}
    (kube.folder / "kubeconfig").write_text(json.dumps(config))
    kube.env["KUBECONFIG"] = str(kube.folder / "kubeconfig")
    fix = checks(kube, status=1)["permissions"]["fix"].partition("run: ")[2]
    for command in fix.replace("YOU", f"system:serviceaccount:{kube.namespace}:newcomer").split(" && "):
        cluster.kubectl(*command.split()[1:])
    assert checks(kube)["permissions"]["verdict"] == "ok"
