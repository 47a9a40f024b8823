"""A run as a ConfigMap and a JobSet: one Job for each slice, one pod for each host."""

import json
from typing import Any

from ruamel.yaml import YAML

from tpuctl.manifests.templating import render_template
from tpuctl.spec import host
from tpuctl.spec.errors import InputError
from tpuctl.spec.exit_codes import FatalExit
from tpuctl.spec.names import REPLICATED_JOB, jobset_name
from tpuctl.spec.recipe import Cluster, Recipe
from tpuctl.spec.slices import Slice

CONTAINER = "workload"
GRACE_SECONDS = 60
CHIP_RESOURCES = {"tpu": "google.com/tpu", "gpu": "nvidia.com/gpu"}
RUN_FOLDER_KEY = "tpuctl/run-folder"
# Annotations that the JobSet and Job controllers put on each pod.
ATTEMPT_KEY = "jobset.sigs.k8s.io/restart-attempt"
SLICE_KEY = "jobset.sigs.k8s.io/job-index"
HOST_KEY = "batch.kubernetes.io/job-completion-index"

_RECIPE_FOLDER, _RECIPE_FILE = "/etc/tpuctl", "recipe.json"
_MAX_CONFIG_MAP_BYTES = 1_000_000
_COORDINATOR_PORT = 8482
_TPU_PORTS = {"tpu-ici": 8471, "megascale": 8080, "tpu-metrics": 8431}
_CAPACITY_LABELS = {"spot": "cloud.google.com/gke-spot", "flex-start": "cloud.google.com/gke-flex-start"}


def render_manifests(recipe: Recipe, run: str, run_folder: str, image: str, namespace: str | None) -> str:
    """`recipe` is resolved. The same arguments give the same text."""
    slice_ = recipe.slice.resolve()
    name = jobset_name(run, slice_)
    resource = CHIP_RESOURCES.get(slice_.platform)
    capacity_label = _CAPACITY_LABELS.get(recipe.cluster.capacity or "")
    values: dict[str, Any] = {
        "name": name,
        "namespace": namespace,
        "labels": {"app.kubernetes.io/managed-by": "tpuctl", "app.kubernetes.io/instance": name},
        "annotations": {RUN_FOLDER_KEY: run_folder},
        "slice": slice_,
        "cluster": recipe.cluster,
        "replicated_job": REPLICATED_JOB,
        "container": CONTAINER,
        "image": image,
        "command": [_literal(word) for word in recipe.command or ["python", "-m", host.WORKLOAD_MODULE]],
        # Another program's exit codes mean nothing to us.
        "fatal_exit_codes": [] if recipe.command else sorted(map(int, FatalExit)),
        "grace_seconds": GRACE_SECONDS,
        "node_selector": _node_selector(slice_, recipe.cluster),
        "tolerated_taints": list(filter(None, [resource, capacity_label])),
        "chip_resource": resource,
        "ports": {"coordinator": _COORDINATOR_PORT} | (_TPU_PORTS if slice_.generation else {}),
        "variables": {key: _literal(value) for key, value in _variables(recipe, slice_, name, run_folder).items()},
        "pod_fields": _pod_fields(slice_),
        "secrets": {variable: reference.split("/") for variable, reference in recipe.secrets.items()},
        "recipe_folder": _RECIPE_FOLDER,
        "recipe_file_name": _RECIPE_FILE,
        "recipe_json": _recipe_json(recipe),
    }
    return "---\n".join(render_template(f"{kind}.yaml.j2", values) for kind in ("recipe-configmap", "jobset"))


def parse_manifests(text: str) -> list[Any]:
    return list(YAML(typ="safe", pure=True).load_all(text))


def _literal(text: str) -> str:
    """Kubernetes expands `$(NAME)` and halves `$$` in commands and variables."""
    return text.replace("$", "$$")


def _recipe_json(recipe: Recipe) -> str:
    text = json.dumps(recipe.as_data(), ensure_ascii=False)
    if len(text.encode()) > _MAX_CONFIG_MAP_BYTES:
        raise InputError(
            "The resolved recipe is over the 1 MB that a ConfigMap holds.", "Use fewer or shorter prompts."
        )
    return text


def slice_labels(slice_: Slice) -> dict[str, str | None]:
    """The labels of the nodes that this slice is made of."""
    if not slice_.generation:
        return {}
    return {
        "cloud.google.com/gke-tpu-accelerator": slice_.generation.gke_accelerator,
        "cloud.google.com/gke-tpu-topology": slice_.topology,
    }


def _node_selector(slice_: Slice, cluster: Cluster) -> dict[str, str | None]:
    selector = slice_labels(slice_)
    if cluster.capacity in _CAPACITY_LABELS:
        selector[_CAPACITY_LABELS[cluster.capacity]] = "true"
    if cluster.reservation:
        selector["cloud.google.com/reservation-name"] = cluster.reservation
    return selector


def _variables(recipe: Recipe, slice_: Slice, name: str, run_folder: str) -> dict[str, str]:
    first_host = f"{name}-{REPLICATED_JOB}-0-0.{name}"
    variables = {
        host.RECIPE: f"{_RECIPE_FOLDER}/{_RECIPE_FILE}",
        host.RUN_FOLDER: run_folder,
        host.HOSTS: str(slice_.total_hosts),
        host.HOSTS_PER_SLICE: str(slice_.hosts),
        host.COORDINATOR: f"{first_host}:{_COORDINATOR_PORT}",
    }
    # GKE adds TPU_WORKER_ID and TPU_WORKER_HOSTNAMES itself, but is not documented to add these.
    if slice_.generation and slice_.count > 1:
        variables |= {"MEGASCALE_COORDINATOR_ADDRESS": first_host, "MEGASCALE_NUM_SLICES": str(slice_.count)}
    return variables | host.jax_environment(slice_) | recipe.env


def _pod_fields(slice_: Slice) -> dict[str, str]:
    annotations = {host.ATTEMPT: ATTEMPT_KEY, host.SLICE_INDEX: SLICE_KEY, host.HOST_IN_SLICE: HOST_KEY}
    if slice_.generation and slice_.count > 1:
        annotations["MEGASCALE_SLICE_ID"] = SLICE_KEY
    fields = {variable: f"metadata.annotations['{key}']" for variable, key in annotations.items()}
    return fields | {host.NAMESPACE: "metadata.namespace"}
