"""The Cloud TPU API. With `machines` set, a queued resource that becomes active boots a stand-in for each VM."""

import re

from google.cloud import tpu_v2
from google.protobuf import empty_pb2

from tests.google_cloud.service import Refusal, Service, found, require, route

ZONE = "us-east5-a"
HOSTS = {
    "v3-8": 1,
    "v5litepod-4": 1,
    "v5litepod-8": 1,
    "v5litepod-16": 4,
    "v5p-16": 2,
    "v5p-384": 48,
    "v5p-512": 64,
    "v6e-8": 1,
}
_ZONE = "/v2/(projects/*/locations/*)"


class Tpu(Service):
    name = "tpu"

    def __init__(self, cloud):
        super().__init__(cloud)
        self.resources, self.nodes, self.requests, self.machines = {}, [], {}, None
        self.has_quota = True

    def only(self):
        (resource,) = self.resources.values()
        return resource

    @route("GET", f"{_ZONE}/acceleratorTypes")
    def list_types(self, request, parent):
        types = [
            {"name": f"{parent}/acceleratorTypes/{name}", "type_": name} for name in HOSTS if parent.endswith(ZONE)
        ]
        return tpu_v2.ListAcceleratorTypesResponse(**request.page("accelerator_types", types))

    @route("GET", f"{_ZONE}/nodes")
    def list_nodes(self, request, parent):
        return tpu_v2.ListNodesResponse(**request.page("nodes", self.nodes))

    @route("GET", f"{_ZONE}/queuedResources")
    def list_resources(self, request, parent):
        return tpu_v2.ListQueuedResourcesResponse(**request.page("queued_resources", list(self.resources.values())))

    @route("GET", "/v2/(projects/*/locations/*/queuedResources/*)")
    def get_resource(self, request, name):
        return found(self.resources, name)

    @route("GET", "/v2/(projects/*/locations/*/operations/*)")
    def get_operation(self, request, name):
        return found(self.operations, name)

    @route("POST", f"{_ZONE}/queuedResources")
    def create_resource(self, request, parent):
        resource, name = request.parse(tpu_v2.QueuedResource), request.query["queuedResourceId"]
        if operation := self.requests.get(request.query.get("requestId")):
            return operation
        (spec,) = resource.tpu.node_spec
        require(re.fullmatch(r"[A-Za-z0-9_.~+%-]+", name) and spec.parent == parent, "Bad id or parent.")
        require(spec.node.runtime_version and (spec.node_id or spec.multislice_params.node_count > 1), "Bad node.")
        require(bool(spec.node.accelerator_type) != bool(spec.node.accelerator_config.topology), "Name the type once.")
        require(not resource.reservation_name or "guaranteed" in resource, "A reservation is guaranteed.")
        resource.name, resource.state.state = f"{parent}/queuedResources/{name}", "CREATING"
        require(resource.name not in self.resources, "Already exists.", "ALREADY_EXISTS")
        if not self.has_quota:
            raise Refusal(
                "RESOURCE_EXHAUSTED", "Quota limit 'TPUV5sLitepodPerProjectPerZoneForTPUAPI' has been exceeded."
            )
        self.resources[resource.name] = resource

        def accept():
            resource.state.state = "WAITING_FOR_RESOURCES"
            if self.machines:
                resource.state.state = "ACTIVE"
                self.machines.boot(
                    resource, max(spec.multislice_params.node_count, 1), HOSTS[spec.node.accelerator_type]
                )
            return resource

        return self.requests.setdefault(request.query.get("requestId", name), self.operation(f"{parent}/", accept))

    @route("DELETE", "/v2/(projects/*/locations/*)(/queuedResources/*)")
    def delete_resource(self, request, parent, rest):
        resource = found(self.resources, parent + rest)
        state, is_forced = resource.state.state.name, request.query.get("force") == "true"
        is_refused = state in ("CREATING", "PROVISIONING", "SUSPENDING") or (state == "ACTIVE" and not is_forced)
        require(not is_refused, f"DeleteQueuedResource is not supported when state is {state}.", "FAILED_PRECONDITION")
        resource.state.state = "DELETING"

        def delete():
            if self.machines:
                self.machines.destroy(resource.name)
            self.resources.pop(resource.name, None)
            return empty_pb2.Empty()

        return self.operation(f"{parent}/", delete)
