"""What a JobSet and its pods say about a run. A JobSet has no condition for pending or running; its pods tell."""

from typing import Any

from tpuctl.backends.protocol import Observation
from tpuctl.manifests.jobset import ATTEMPT_KEY, HOST_KEY, SLICE_KEY

type Object = dict[str, Any]

_PULL_FIX = "Check the image's name, and that the nodes may pull it."
_WAITING_FIXES = {
    "ErrImagePull": _PULL_FIX,
    "ImagePullBackOff": _PULL_FIX,
    "InvalidImageName": _PULL_FIX,
    "CreateContainerConfigError": "Create the Secret: kubectl create secret generic SECRET --from-literal=KEY=VALUE",
}


def pod_source(pod: Object, hosts_per_slice: int) -> tuple[int, int]:
    """The pod's attempt and host."""
    attempt, slice_, host = (
        int(pod["metadata"]["annotations"].get(key, 0)) for key in (ATTEMPT_KEY, SLICE_KEY, HOST_KEY)
    )
    return attempt, slice_ * hosts_per_slice + host


def observation_of(jobset: Object, pods: list[Object], hosts: int, hosts_per_slice: int) -> Observation:
    status = jobset.get("status", {})
    attempt = status.get("restarts", 0)
    conditions = {entry["type"]: entry for entry in status.get("conditions", []) if entry["status"] == "True"}
    current = {host: pod for pod in pods for number, host in [pod_source(pod, hosts_per_slice)] if number == attempt}
    current = dict(sorted(current.items()))
    if "Completed" in conditions:
        return Observation("succeeded", attempt=attempt)
    if "Failed" in conditions:
        return Observation("failed", *_failure(current, conditions["Failed"]), attempt)
    if jobset["spec"].get("suspend"):
        return Observation("pending", "The JobSet is suspended: it waits in its queue.", attempt=attempt)
    # With exclusive placement the other pods wait for the first, so the lowest host has the reason.
    for host, pod in current.items():
        if pod["status"].get("phase", "Pending") == "Pending":
            return Observation("pending", *_why_pending(host, pod["status"]), attempt)
    if len(current) < hosts and not any(pod["status"]["phase"] != "Running" for pod in current.values()):
        return Observation("pending", f"{len(current)} of {hosts} pods have been created.", attempt=attempt)
    return Observation("running", attempt=attempt)


def _container_state(status: Object, state: str) -> Object:
    return next((c["state"][state] for c in status.get("containerStatuses", []) if state in c.get("state", {})), {})


def _why_pending(host: int, status: Object) -> tuple[str, str | None]:
    for condition in status.get("conditions", []):
        if condition["type"] == "PodScheduled" and condition["status"] == "False":
            fix = "Wait for the node pool to scale up or come free; check that one has this slice's shape and capacity."
            return f"Host {host} has no node: {condition.get('message', condition.get('reason'))}", fix
    waiting = _container_state(status, "waiting")
    if (reason := waiting.get("reason")) in _WAITING_FIXES:
        return f"Host {host} cannot start: {reason}: {waiting.get('message', '')}", _WAITING_FIXES[reason]
    return f"Host {host} is starting its container.", None


def _failure(pods: dict[int, Object], condition: Object) -> tuple[str, str | None]:
    ends = {host: _container_state(pod["status"], "terminated") for host, pod in pods.items()}
    failed = [(end.get("finishedAt") or "", host, end) for host, end in ends.items() if end.get("exitCode")]
    if not failed:
        return f"The JobSet failed: {condition.get('message', condition.get('reason'))}", None
    _, host, end = min(failed, key=lambda entry: entry[:2])
    cause = f" ({end['reason']})" if end.get("reason", "Error") != "Error" else ""
    return f"Host {host} exited with status {end['exitCode']}{cause}.", f"See the end of the log of host {host}."
