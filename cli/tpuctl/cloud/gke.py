"""GKE's API: clusters, node pools and their long operations."""

import logging
from typing import Any

from google.api_core.exceptions import exception_class_for_grpc_status, from_http_response
from google.auth.transport.requests import AuthorizedSession
from google.cloud import container_v1

from tpuctl.cloud.apis import MADE_BY, RETRY, Api, CloudError, credentials, endpoint, ignoring
from tpuctl.cloud.polling import polls
from tpuctl.spec.errors import InputError
from tpuctl.spec.settings import Settings, region_of

log = logging.getLogger(__name__)

_LONGEST_POLL_SECONDS = 10
_LONGEST_WAIT_FOR_OTHERS = 3600


def _api(project: str) -> Api:
    return Api("container", "roles/container.admin", project, container_v1.ClusterManagerClient)


def is_ours(labels: Any) -> bool:
    return MADE_BY.items() <= dict(labels).items()


def clusters_in(project: str) -> list[Any]:
    listing = _api(project).call("list_clusters", parent=f"projects/{project}/locations/-")
    if listing.missing_zones:
        log.warning("Clusters in %s cannot be seen now.", ", ".join(listing.missing_zones))
    return list(listing.clusters)


class GkeCluster:
    def __init__(self, project: str, location: str, name: str) -> None:
        self.project, self.location, self.name = project, location, name
        self._api = _api(project)
        self._parent = f"projects/{project}/locations/{location}"
        self._path = f"{self._parent}/clusters/{name}"

    @classmethod
    def of(cls, settings: Settings) -> "GkeCluster":
        project, name = settings.required("project"), settings.required("cluster")
        return cls(project, settings.location or region_of(settings.required("zone")), name)

    def __str__(self) -> str:
        return f"{self.name} in {self.location}"

    @property
    def kube_context(self) -> str:
        """As gcloud names it."""
        return f"gke_{self.project}_{self.location}_{self.name}"

    @property
    def flags(self) -> str:
        """For gcloud."""
        return f"--location {self.location} --project {self.project}"

    def find(self) -> Any:
        return self._api.find("get_cluster", name=self._path)

    def get(self) -> Any:
        if (cluster := self.find()) is None:
            fix = "`tpuctl cluster list` shows those that it has, and `tpuctl cluster create` makes one."
            raise InputError(f"The project {self.project} has no cluster {self}.", fix)
        return cluster

    def create(self, cluster: dict[str, Any]) -> None:
        with ignoring(409):  # A retry meets its own first try.
            self._change("create_cluster", parent=self._parent, cluster=cluster)
        self.settled()

    def delete(self) -> None:
        with ignoring(404):
            self._change("delete_cluster", name=self._path)

    def create_pool(self, pool: dict[str, Any]) -> Any:
        """Returns the cluster as it then is."""
        with ignoring(409):
            self._change("create_node_pool", parent=self._path, node_pool=pool)
        return self.settled()

    def delete_pool(self, name: str) -> None:
        with ignoring(404):
            self._change("delete_node_pool", name=f"{self._path}/nodePools/{name}")

    def settled(self) -> Any:
        """The cluster, once it and its pools are no longer being made or deleted. Raises if it is broken."""
        for _ in polls(_LONGEST_POLL_SECONDS):
            found = self.get()
            if not any(each.status.name in ("PROVISIONING", "STOPPING") for each in [found, *found.node_pools]):
                break
        if found.status.name == "ERROR":
            error = self.failure_of(found)
            raise CloudError(error.message, f"{error.fix} To start afresh: tpuctl cluster delete {self.name}".strip())
        return found

    def failure_of(self, broken: Any) -> CloudError:
        """Of a cluster or a pool."""
        said = " ".join(condition.message for condition in broken.conditions) or broken.status_message
        return self._api.refusal(400, f"{broken.name} is broken. {said}")

    def _change(self, method: str, **request: Any) -> None:
        operation = self._started(method, request)
        for number in polls(_LONGEST_POLL_SECONDS):
            if number:
                operation = self._api.call("get_operation", name=f"{self._parent}/operations/{operation.name}")
            if operation.status.name == "DONE":
                break
        if operation.error.code or operation.status_message:
            kind = exception_class_for_grpc_status(operation.error.code)
            raise self._api.refusal(int(kind.code or 500), operation.error.message or operation.status_message)

    def _started(self, method: str, request: dict[str, Any]) -> Any:
        """A cluster takes one kind of change at a time, and GKE makes some by itself."""
        for number in polls(_LONGEST_POLL_SECONDS, _LONGEST_WAIT_FOR_OTHERS):
            try:
                return self._api.call(method, **request)
            except CloudError as error:
                if error.reason != "CLUSTER_ALREADY_HAS_OPERATION" and "incompatible operation" not in error.message:
                    raise
                busy = error
            if not number:
                log.info("Waiting for another operation on the cluster to end.")
        raise busy

    def create_workload_policy(self, name: str, topology: str) -> None:
        """Unless it exists. These are Compute Engine's only calls, which do not warrant its 100 MB client."""
        api, session = Api("compute", "roles/compute.instanceAdmin.v1", self.project), AuthorizedSession(credentials())
        region = f"{endpoint('compute')}/compute/v1/projects/{self.project}/regions/{region_of(self.location)}"

        @RETRY
        def post(path: str, body: Any = None) -> Any:
            if not (response := session.post(f"{region}/{path}", json=body, timeout=150)).ok:
                raise from_http_response(response)
            return response.json()

        with ignoring(409), api.calling():
            policy = {"type": "HIGH_THROUGHPUT", "acceleratorTopology": topology}
            operation = post("resourcePolicies", {"name": name, "workloadPolicy": policy})
            while operation["status"] != "DONE":
                operation = post(f"operations/{operation['name']}/wait")
            if errors := operation.get("error", {}).get("errors"):
                raise api.refusal(operation.get("httpErrorStatusCode", 400), errors[0]["message"])
