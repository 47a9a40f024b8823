"""Whether the bucket, the cluster and the image are ready for a launch."""

import re
import uuid
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel

from tpuctl.backends.kube_api import ApiError, connect
from tpuctl.backends.kube_objects import JOBSET_API, Object, RunObjects, name_of
from tpuctl.cloud.image import is_stale
from tpuctl.cloud.registry import has_image
from tpuctl.manifests.jobset import CHIP_RESOURCES, node_selector
from tpuctl.spec.cluster import Cluster
from tpuctl.spec.errors import TpuctlError, listed
from tpuctl.spec.locations import GCS
from tpuctl.spec.recipe import Recipe
from tpuctl.spec.resolution import host_shape_is_open, resolved
from tpuctl.spec.settings import Settings, settings_file
from tpuctl.store.summaries import SHARED_FOLDER

type Verdict = Literal["ok", "warning", "failed"]

_OLDEST_JOBSET = (0, 10, 1)
_INSTALL = "kubectl apply --server-side -f https://github.com/kubernetes-sigs/{0}/releases/download/{1}/manifests.yaml"
_INSTALL_JOBSET, _INSTALL_KUEUE = _INSTALL.format("jobset", "v0.12.0"), _INSTALL.format("kueue", "v0.17.0")
_NEEDED = {
    "jobsets.jobset.x-k8s.io": ("create", "get", "delete"),
    "configmaps": ("create",),
    "pods": ("list",),
    "pods/log": ("get",),
}
_NEEDED_TO_SERVE = {"services": ("create", "delete"), "pods/portforward": ("get", "create")}
_POOL_LABEL, _IDENTITY_LABEL = "cloud.google.com/gke-nodepool", "iam.gke.io/gke-metadata-server-enabled"
_WRITING_ROLES = ("roles/storage.objectUser", "roles/storage.objectAdmin", "roles/storage.admin")
_ON_CLUSTER = "--cluster CLUSTER --location LOCATION"
_BUILD = "tpuctl image build --push"


class Check(BaseModel):
    """A warning is what could not be seen from here, or may be as meant."""

    name: str
    verdict: Verdict
    message: str
    fix: str = ""

    def __init__(self, name: str, verdict: Verdict, message: str, fix: str = "") -> None:
        super().__init__(name=name, verdict=verdict, message=message, fix=fix)


def examine(settings: Settings, recipe: Recipe | None) -> Iterator[Check]:
    yield (bucket := _bucket(settings))
    yield _image((recipe and recipe.image) or settings.image)
    cluster = recipe.cluster if recipe else Cluster()
    try:
        api = connect(settings.kube_context)
        objects = RunObjects(api, cluster.namespace or settings.namespace or api.default_namespace, "")
        permissions = _permissions(objects, _NEEDED | (_NEEDED_TO_SERVE if recipe and recipe.serve else {}))
        yield Check("cluster", "ok", f"{api.context}, Kubernetes {api.get('/version')['gitVersion']}.")
        yield from (permissions, _jobset(objects), _kueue(objects, cluster))
        nodes = objects.tpu_nodes()
    except TpuctlError as error:
        yield Check("cluster", "failed", error.message, error.fix)
        return
    if recipe and recipe.slice.resolve().generation:
        yield _pools(recipe, settings, nodes)
    if bucket.verdict == "ok":
        yield _identity(settings, objects.namespace, cluster, nodes or [])


def _bucket(settings: Settings) -> Check:
    from tpuctl.store.places import place

    if not settings.runs_location.startswith(GCS):
        return Check("bucket", "failed", "None is set.", f"Write `output: gs://BUCKET/runs` in {settings_file()}.")
    probe = place(settings.runs_location) / SHARED_FOLDER / f"doctor-{uuid.uuid4().hex}"
    try:
        probe.write(b"")
        probe.delete()
    except TpuctlError as error:
        return Check("bucket", "failed", error.message, error.fix)
    return Check("bucket", "ok", f"Your credentials can write to {settings.runs_location}.")


def _image(image: str | None) -> Check:
    if not image:
        return Check("image", "failed", "None is set.", f"{_BUILD} --registry REGION-docker.pkg.dev/PROJECT/REPOSITORY")
    if (is_there := has_image(image)) is False:
        return Check("image", "failed", f"Its registry does not have {image}.", _BUILD)
    if is_stale(image):
        return Check("image", "warning", f"{image} was built from another tpuctl than this one.", _BUILD)
    if not is_there:
        return Check("image", "warning", f"The registry does not tell this machine whether it has {image}.")
    return Check("image", "ok", f"{image} is in its registry.")


def _permissions(objects: RunObjects, needed: dict[str, tuple[str, ...]]) -> Check:
    def may(verb: str, written: str) -> bool:
        resource, _, group = written.partition(".")
        resource, _, part = resource.partition("/")
        asked = {
            "namespace": objects.namespace,
            "verb": verb,
            "group": group,
            "resource": resource,
            "subresource": part,
        }
        review = {"spec": {"resourceAttributes": asked}}
        return bool(
            objects.api.create("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)["status"]["allowed"]
        )

    if not (
        denied := [(verb, resource) for resource, verbs in needed.items() for verb in verbs if not may(verb, resource)]
    ):
        return Check("permissions", "ok", f"You may launch and follow runs in the namespace {objects.namespace}.")
    verbs, resources = (",".join(dict.fromkeys(column)) for column in zip(*denied, strict=True))
    kubectl = f"kubectl -n {objects.namespace} create"
    fix = f"Have an administrator run: {kubectl} role tpuctl --verb={verbs} --resource={resources}"
    message = f"In {objects.namespace} you may not {listed(map(' '.join, denied))}."
    return Check("permissions", "failed", message, f"{fix} && {kubectl} rolebinding tpuctl --role=tpuctl --user=YOU")


def _version(objects: RunObjects, project: str) -> tuple[int, ...] | None:
    """From the tag of its controller's image, where it is installed in the usual way and we may look."""
    try:
        deployment = objects.api.get(
            f"/apis/apps/v1/namespaces/{project}-system/deployments/{project}-controller-manager"
        )
    except ApiError:
        return None
    containers = deployment["spec"]["template"]["spec"]["containers"] if deployment else []
    tag = re.search(rf"/{project}:v(\d+)\.(\d+)\.(\d+)", " ".join(container["image"] for container in containers))
    return tuple(map(int, tag.groups())) if tag else None


def _spelled(version: tuple[int, ...]) -> str:
    return "v" + ".".join(map(str, version))


def _jobset(objects: RunObjects) -> Check:
    if not objects.api.get(JOBSET_API):
        return Check("JobSet", "failed", "It is not installed.", _INSTALL_JOBSET)
    if not (version := _version(objects, "jobset")):
        return Check(
            "JobSet", "warning", f"It is installed. Its version, {_spelled(_OLDEST_JOBSET)} or later, cannot be seen."
        )
    if version < _OLDEST_JOBSET:
        return Check(
            "JobSet", "failed", f"{_spelled(version)} is older than {_spelled(_OLDEST_JOBSET)}.", _INSTALL_JOBSET
        )
    return Check("JobSet", "ok", f"{_spelled(version)}.")


def _kueue(objects: RunObjects, cluster: Cluster) -> Check:
    if not objects.has_kueue():
        if cluster.queue:
            return Check(
                "Kueue", "warning", f"It is not installed, so no run waits in {cluster.queue}.", _INSTALL_KUEUE
            )
        return Check("Kueue", "ok", "It is not installed, and only `cluster.queue` needs it.")
    version, queues = _version(objects, "kueue"), objects.kueue("localqueues")
    names = list(map(name_of, queues or []))
    message = (
        f"{_spelled(version) if version else 'It is installed'}; queues: {', '.join(names) or 'none can be seen'}."
    )
    if cluster.queue and queues is not None and cluster.queue not in names:
        return Check(
            "Kueue",
            "failed",
            f"{message} {cluster.queue} is not one.",
            f"--set cluster.queue={names[0] if names else 'null'}",
        )
    return Check("Kueue", "ok", message)


def _pools(recipe: Recipe, settings: Settings, nodes: list[Object] | None) -> Check:
    if nodes is None:
        return Check("node pools", "warning", "You may not list the nodes.")
    selector = node_selector(recipe.slice.resolve(), recipe.cluster)
    suited = [node for node in nodes if selector.items() <= node["metadata"]["labels"].items()]
    sizes = [int(node["status"].get("capacity", {}).get(CHIP_RESOURCES["tpu"], 0)) for node in suited]
    per_host = settings.chips_per_host or (max(sizes, default=0) if host_shape_is_open(recipe) else None)
    slice_ = resolved(recipe, per_host).slice.resolve()
    pools = Counter(
        node["metadata"]["labels"].get(_POOL_LABEL)
        for node, chips in zip(suited, sizes, strict=True)
        if chips >= slice_.chips_per_host
    )
    if (whole := sum(count // slice_.hosts for count in pools.values())) >= slice_.count:
        return Check("node pools", "ok", f"There are nodes for {whole} × {slice_.name}.")
    fix = f"gcloud container node-pools create {slice_.name} {_ON_CLUSTER}"
    fix += f" --machine-type {slice_.machine_type} --num-nodes {slice_.hosts}"
    fix += f" --tpu-topology {slice_.topology}" * (slice_.hosts > 1) + " --spot" * (recipe.cluster.capacity == "spot")
    message = f"There are nodes for {whole} of {slice_.count} × {slice_.name}. A pool with no nodes cannot be seen."
    return Check("node pools", "warning", message, fix)


def _identity(settings: Settings, namespace: str, cluster: Cluster, nodes: list[Object]) -> Check:
    from tpuctl.store.gcs import GcsPlace

    name, account, output = "Workload Identity", cluster.service_account or "default", GcsPlace(settings.runs_location)
    if cluster.host_network:
        return Check(name, "warning", "With `cluster.host_network`, pods act as their node's account.")
    if off := [labels for node in nodes if (labels := node["metadata"]["labels"]).get(_IDENTITY_LABEL) != "true"]:
        pool = off[0].get(_POOL_LABEL, "POOL")
        fix = f"gcloud container node-pools update {pool} {_ON_CLUSTER} --workload-metadata GKE_METADATA"
        return Check(name, "warning", f"It is off in the pool {pool}, whose pods act as their node's account.", fix)
    subject = f"svc.id.goog/subject/ns/{namespace}/sa/{account}"
    endings = (subject, f"svc.id.goog/namespace/{namespace}", f"svc.id.goog[{namespace}/{account}]")
    if any(member.endswith(endings) for member in output.members_with(_WRITING_ROLES)):
        return Check(name, "ok", f"The bucket lets {namespace}/{account} write.")
    member = f"principal://iam.googleapis.com/projects/NUMBER/locations/global/workloadIdentityPools/PROJECT.{subject}"
    fix = f"gcloud storage buckets add-iam-policy-binding {GCS}{output.bucket}"
    fix += f" --role {_WRITING_ROLES[0]} --member {member}"
    return Check(
        name, "warning", f"No grant to {namespace}/{account} can be seen on the bucket; the project may have one.", fix
    )
