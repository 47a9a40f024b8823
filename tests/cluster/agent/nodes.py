"""Keeps a Node Ready, and tells the API server where its logs are served."""

import asyncio

from tests.cluster.agent.api import Api, now

NODE_IP = "127.0.0.1"
LEASE_SECONDS = 40


async def keep_ready(api: Api, node: dict, port: int) -> None:
    name = node["metadata"]["name"]
    status = {
        "addresses": [{"type": "InternalIP", "address": NODE_IP}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
    }
    lease = {
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {
            "name": name,
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": node["metadata"]["uid"]}],
        },
    }
    lease_path = f"/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{name}"
    while node := await api.request("GET", f"/api/v1/nodes/{name}"):
        # At first, and after a stall long enough for the node controller to have given up on it.
        if not any(
            each["type"] == "Ready" and each["status"] == "True" for each in node["status"].get("conditions", ())
        ):
            ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "message": ""}
            status["conditions"] = [ready | {"lastHeartbeatTime": now(), "lastTransitionTime": now()}]
            await api.request("PATCH", f"/api/v1/nodes/{name}/status", {"status": status})
        lease["spec"] = {
            "holderIdentity": name,
            "leaseDurationSeconds": LEASE_SECONDS,
            "renewTime": now("microseconds"),
        }
        await api.request("PATCH", lease_path, lease, fieldManager="kubelet", force="true")
        await asyncio.sleep(LEASE_SECONDS / 4)
