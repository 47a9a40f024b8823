"""What a recipe names on a cluster, looked up before launch. Not everyone who may launch may look."""

import contextlib
import logging

from tpuctl.backends.kube_api import ApiError
from tpuctl.backends.kube_objects import RunObjects, name_of
from tpuctl.spec.errors import InputError, suggest
from tpuctl.spec.recipe import Recipe

log = logging.getLogger(__name__)

_PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"


def with_priority_found(objects: RunObjects, recipe: Recipe) -> Recipe:
    """`priority` may name one of Kueue's classes, which goes into a label and not into the pod."""
    cluster = recipe.cluster
    if cluster.priority and cluster.queue and _is_absent(objects, f"{_PRIORITY_CLASSES}/{cluster.priority}"):
        classes = objects.kueue("workloadpriorityclasses", namespaced=False) or []
        if cluster.priority in map(name_of, classes):
            return recipe.edited({("cluster", "priority"): None, ("cluster", "queue_priority"): cluster.priority})
    return recipe


def check_references(objects: RunObjects, recipe: Recipe) -> None:
    """Without these there would be no pod, or none that starts, and only an event would say so."""
    cluster = recipe.cluster
    needed = [
        ("service_account", cluster.service_account, f"{objects.core}/serviceaccounts"),
        ("pull_secret", cluster.pull_secret, f"{objects.core}/secrets"),
        ("priority", cluster.priority, _PRIORITY_CLASSES),
        *(("mounts", mount.claim, f"{objects.core}/persistentvolumeclaims") for mount in cluster.mounts),
    ]
    for key, name, path in needed:
        if name and _is_absent(objects, f"{path}/{name}"):
            where = "the cluster" if key == "priority" else f"the namespace {objects.namespace}"
            fix = "Create it, or remove the key."
            raise InputError(f"cluster.{key}: `{name}` is not among the {path.rpartition('/')[2]} of {where}.", fix)
    if cluster.queue:
        _check_queue(objects, cluster.queue, cluster.queue_priority)
    for variable, reference in recipe.secrets.items():
        with contextlib.suppress(ApiError):
            if objects.secret(reference) is None:
                name, key = reference.split("/")
                command = f"{objects.kubectl} create secret generic {name} --from-literal={key}=…"
                log.warning("The pods will wait until the Secret for %s exists: %s", variable, command)
    if cluster.host_network and cluster.service_account:
        log.warning("On the host's network, pods act as their node's account, not as %s.", cluster.service_account)


def _check_queue(objects: RunObjects, queue: str, priority: str | None) -> None:
    if not objects.has_kueue():
        log.warning("The cluster has no Kueue, so the run will not wait in the queue %s.", queue)
        return
    for key, name, found in (
        ("queue", queue, objects.kueue("localqueues")),
        ("queue_priority", priority, objects.kueue("workloadpriorityclasses", namespaced=False) if priority else None),
    ):
        if found is not None and name not in (names := list(map(name_of, found))):
            fix = suggest(name or "", names) if names else "There is none: create one, or remove the key."
            raise InputError(f"cluster.{key}: Kueue has no `{name}` for the namespace {objects.namespace}.", fix)


def _is_absent(objects: RunObjects, path: str) -> bool:
    with contextlib.suppress(ApiError):
        return objects.api.get(path) is None
    return False
