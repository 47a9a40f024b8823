"""Runs as JobSets."""

import base64
import contextlib
import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

from tpuctl.backends.jobset_state import Object, observation_of, pod_source
from tpuctl.backends.kube_api import ApiError, KubeApi, connect
from tpuctl.backends.protocol import Observation, Placement, Unreachable
from tpuctl.manifests import jobset as manifests
from tpuctl.spec.errors import InputError, TpuctlError
from tpuctl.spec.names import jobset_name
from tpuctl.spec.recipe import Recipe
from tpuctl.spec.resolution import host_shape_is_open, resolved
from tpuctl.spec.settings import Settings
from tpuctl.spec.slices import Slice
from tpuctl.store.logs import LogLine, timestamp
from tpuctl.store.redaction import redactor
from tpuctl.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_JOBSET_API = "/apis/jobset.x-k8s.io/v1alpha2"
_STOP_SECONDS = manifests.GRACE_SECONDS + 120


class _Objects:
    """One run's objects on a cluster."""

    def __init__(self, api: KubeApi, namespace: str, name: str) -> None:
        self.api, self.name = api, name
        self.core = f"/api/v1/namespaces/{namespace}"
        self.jobsets = f"{_JOBSET_API}/namespaces/{namespace}/jobsets"
        self.jobset = f"{self.jobsets}/{name}"

    @classmethod
    def of(cls, folder: RunFolder) -> "_Objects":
        handle = folder.record.handle
        api = connect(handle.get("context"))
        if handle.get("server", api.server) != api.server:
            message = f"It ran on {handle['server']}, and the context {api.context} now points at {api.server}."
            raise Unreachable(message, "Use a kubeconfig that has that cluster.")
        return cls(api, handle["namespace"], handle["jobset"])

    def own_jobset(self, folder: RunFolder) -> Object | None:
        """A JobSet of the same name may belong to a run in another bucket, or this folder may be a copy."""
        jobset = self.api.get(self.jobset)
        annotations = jobset["metadata"].get("annotations", {}) if jobset else {}
        return jobset if annotations.get(manifests.RUN_FOLDER_KEY) == folder.url else None

    def pods(self) -> list[Object]:
        return self.api.get(f"{self.core}/pods", labelSelector=f"jobset.sigs.k8s.io/jobset-name={self.name}")["items"]

    def secret(self, reference: str) -> str | None:
        name, key = reference.split("/")
        value = (self.api.get(f"{self.core}/secrets/{name}") or {}).get("data", {}).get(key)
        return None if value is None else base64.b64decode(value).decode(errors="replace")


class KubernetesBackend:
    name = "kubernetes"
    sees_local_files = False

    def place(self, recipe: Recipe, folder: RunFolder, settings: Settings) -> Placement:
        image = recipe.image or settings.image
        assert image
        api = connect(settings.kube_context)
        chips_per_host = settings.chips_per_host
        if not chips_per_host and host_shape_is_open(recipe):
            chips_per_host = _chips_per_node(api, recipe.slice.resolve())
        recipe = resolved(recipe, chips_per_host)
        namespace = recipe.cluster.namespace or settings.namespace or api.default_namespace
        objects = _Objects(api, namespace, jobset_name(folder.name, recipe.slice.resolve()))
        config_map, jobset = manifests.parse_manifests(
            manifests.render_manifests(recipe, folder.name, folder.url, image, namespace)
        )
        if not api.get(_JOBSET_API):
            fix = "Install JobSet v0.10.1 or later: https://jobset.sigs.k8s.io/docs/installation/"
            raise TpuctlError(f"The cluster {api.context} has no JobSet controller.", fix)
        with _explaining_refusal(objects.name, namespace):
            api.create(objects.jobsets, jobset, dry_run=True)
            api.create(f"{objects.core}/configmaps", config_map, dry_run=True)
        _check_references(objects, recipe, namespace)
        handle = {"context": api.context, "server": api.server, "namespace": namespace, "jobset": objects.name}
        return Placement(recipe, handle, image)

    def start(self, folder: RunFolder) -> None:
        record, objects = folder.record, _Objects.of(folder)
        namespace, recipe = record.handle["namespace"], Recipe.model_validate(record.recipe)
        text = manifests.render_manifests(recipe, folder.name, folder.url, record.image or "", namespace)
        config_map, jobset = manifests.parse_manifests(text)
        with _explaining_refusal(objects.name, namespace):
            uid = objects.api.create(objects.jobsets, jobset)["metadata"]["uid"]
        try:
            # Pods wait for their ConfigMap, so it can come second, and be deleted with the JobSet that owns it.
            owner = {"apiVersion": jobset["apiVersion"], "kind": jobset["kind"], "name": objects.name, "uid": uid}
            config_map["metadata"]["ownerReferences"] = [owner]
            objects.api.create(f"{objects.core}/configmaps", config_map)
            folder.attempt(0).record_start({"uid": uid})
        except BaseException:
            objects.api.delete(objects.jobset)
            raise

    def observe(self, folder: RunFolder) -> Observation:
        objects = _Objects.of(folder)
        try:
            if not (jobset := objects.own_jobset(folder)):
                return Observation("lost", "Its JobSet is gone.", "It was deleted other than by `tpuctl stop`.")
            return observation_of(jobset, objects.pods(), folder.record.hosts, _hosts_per_slice(jobset))
        except ApiError as error:
            raise Unreachable(error.message, error.fix) from error

    def stop(self, folder: RunFolder) -> None:
        objects = _Objects.of(folder)
        if not objects.own_jobset(folder):
            return
        objects.api.delete(objects.jobset)
        deadline = time.monotonic() + _STOP_SECONDS
        while objects.pods() or objects.api.get(objects.jobset):
            if time.monotonic() > deadline:
                fix = "A node may be down. Run `tpuctl stop` again, or look with `kubectl get pods`."
                raise TpuctlError(f"The pods of {objects.name} are still there after {_STOP_SECONDS} s.", fix)
            time.sleep(0.5)

    def uncollected_logs(self, folder: RunFolder, since_seconds: int | None = None) -> list[LogLine]:
        objects = _Objects.of(folder)
        if not (jobset := objects.own_jobset(folder)):
            return []
        try:
            redact = redactor(objects.secret(ref) or "" for ref in folder.record.recipe.get("secrets", {}).values())
        except ApiError as error:
            fix = "Read them with `kubectl logs`."
            raise Unreachable("The pods' logs cannot be cleared of secrets that you may not read.", fix) from error

        def of_pod(pod: Object) -> list[LogLine]:
            path = f"{objects.core}/pods/{pod['metadata']['name']}/log"
            try:
                data = objects.api.request(
                    "GET", path, container=manifests.CONTAINER, timestamps="true", sinceSeconds=since_seconds
                )
            except ApiError as error:
                if error.status in (400, 404):  # It has not started, or has just gone.
                    return []
                raise
            source = pod_source(pod, _hosts_per_slice(jobset))
            lines = (line.partition(" ") for line in data.decode(errors="replace").split("\n"))
            return [
                LogLine(timestamp(datetime.fromisoformat(at)), *source, redact(text))
                for at, _, text in lines
                if at.endswith("Z")
            ]

        with ThreadPoolExecutor(8) as pool:
            return [line for lines in pool.map(of_pod, objects.pods()) for line in lines]


def _hosts_per_slice(jobset: Object) -> int:
    return int(jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["completions"])


def _chips_per_node(api: KubeApi, slice_: Slice) -> int | None:
    """The host shape of the cluster's pools of this slice, if it has any with nodes and we may look."""
    selector = ",".join(f"{label}={value}" for label, value in manifests.slice_labels(slice_).items())
    with contextlib.suppress(ApiError):
        nodes = api.get("/api/v1/nodes", labelSelector=selector)["items"]
        chips = (int(node["status"].get("capacity", {}).get(manifests.CHIP_RESOURCES["tpu"], 0)) for node in nodes)
        return max(chips, default=0) or None
    return None


@contextlib.contextmanager
def _explaining_refusal(name: str, namespace: str) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        if error.status == 409:
            raise InputError(f"The namespace {namespace} already has `{name}`.", "Choose another --name.") from error
        if error.status == 404:
            raise InputError(
                f"The cluster has no namespace `{namespace}`.", "Create it, or set `cluster.namespace`."
            ) from error
        raise


def _check_references(objects: _Objects, recipe: Recipe, namespace: str) -> None:
    """Without these the Job could make no pod, and would say so only in an event."""
    cluster = recipe.cluster
    needed = {
        "service_account": cluster.service_account and f"{objects.core}/serviceaccounts/{cluster.service_account}",
        "priority": cluster.priority and f"/apis/scheduling.k8s.io/v1/priorityclasses/{cluster.priority}",
    }
    for key, path in needed.items():
        with contextlib.suppress(ApiError):  # Not everyone who may launch may look.
            if path and not objects.api.get(path):
                raise InputError(
                    f"cluster.{key}: the cluster has no `{getattr(cluster, key)}`.", "Create it, or remove the key."
                )
    for variable, reference in recipe.secrets.items():
        with contextlib.suppress(ApiError):
            if objects.secret(reference) is None:
                name, key = reference.split("/")
                command = f"kubectl -n {namespace} create secret generic {name} --from-literal={key}=…"
                log.warning("The pods will wait until the Secret for %s exists: %s", variable, command)
