"""Cluster DNS for headless Services. Like CoreDNS, it answers from the EndpointSlices that Kubernetes keeps."""

import asyncio
import socket

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from tests.cluster.agent.api import Api
from tests.cluster.agent.network import BRIDGE_IP, Network

DOMAIN = "cluster.local"


def resolv_conf(namespace: str) -> str:
    return f"nameserver {BRIDGE_IP}\nsearch {namespace}.svc.{DOMAIN} svc.{DOMAIN} {DOMAIN}\noptions ndots:5\n"


class NameServer:
    def __init__(self, api: Api, network: Network) -> None:
        self._api = api
        self._slices: dict[str, dict] = {}
        self._socket = network.namespace.bind(socket.SOCK_DGRAM, (BRIDGE_IP, 53))

    async def run(self) -> None:
        asyncio.get_running_loop().add_reader(self._socket, self._answer)
        async for uid, endpoint_slice in self._api.watch("/apis/discovery.k8s.io/v1/endpointslices"):
            if endpoint_slice:
                self._slices[uid] = endpoint_slice
            else:
                self._slices.pop(uid, None)

    def _answer(self) -> None:
        wire, client = self._socket.recvfrom(4096)
        response = dns.message.make_response(dns.message.from_wire(wire), recursion_available=True)
        [question] = response.question
        addresses = self._lookup(question.name.to_text(omit_final_dot=True).lower())
        if not addresses:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif question.rdtype == dns.rdatatype.A:
            response.answer.append(dns.rrset.from_text_list(question.name, 0, "IN", "A", addresses))
        self._socket.sendto(response.to_wire(), client)

    def _lookup(self, name: str) -> list[str]:
        addresses = []
        for endpoint_slice in self._slices.values():
            metadata = endpoint_slice["metadata"]
            service = metadata.get("labels", {}).get("kubernetes.io/service-name")
            service_name = f"{service}.{metadata['namespace']}.svc.{DOMAIN}"
            for endpoint in endpoint_slice.get("endpoints") or ():
                names = (service_name, f"{endpoint.get('hostname')}.{service_name}")
                if name in names and endpoint["conditions"].get("ready", True):
                    addresses += endpoint["addresses"]
        return addresses
