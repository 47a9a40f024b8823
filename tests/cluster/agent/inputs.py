"""A container's environment, command line and volumes, by the kubelet's rules and with its messages."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path

from tests.cluster.agent.api import Api


class Waiting(Exception):
    """The container cannot start yet. With `event`, the message goes to an event of that reason alone."""

    def __init__(self, reason: str, message: str, event: str | None = None) -> None:
        super().__init__(message)
        self.reason, self.message, self.event = reason, message, event


def expand(text: str, env: Mapping[str, str]) -> str:
    """`$(NAME)` becomes its value if it has one, and `$$` becomes `$`."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[0] == "$$" else env.get(match[1], match[0]), text)


def field(pod: dict, path: str) -> str:
    if match := re.fullmatch(r"metadata\.(labels|annotations)\['(.*)'\]", path):
        return pod["metadata"].get(match[1], {}).get(match[2], "")
    section, name = path.split(".")
    return pod[section].get(name, "")


async def environment(api: Api, pod: dict, container: dict) -> dict[str, str]:
    """The variables that the pod declares. Only these, not the image's, are seen by `$(NAME)`."""
    env: dict[str, str] = {}
    try:
        for source in container.get("envFrom", ()):
            kind = "secret" if "secretRef" in source else "configMap"
            data = await _data(api, pod, kind, source[f"{kind}Ref"])
            env |= {source.get("prefix", "") + key: value.decode() for key, value in data.items()}
        for variable in container.get("env", ()):
            if "valueFrom" not in variable:
                env[variable["name"]] = expand(variable.get("value", ""), env)
            elif (value := await _value_from(api, pod, variable["valueFrom"])) is not None:
                env[variable["name"]] = value
    except LookupError as error:
        raise Waiting("CreateContainerConfigError", error.args[0]) from None
    return env


async def prepare_volume(api: Api, pod: dict, volume: dict, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if "emptyDir" in volume:
        return
    try:
        if source := volume.get("configMap"):
            data = await _data(api, pod, "configMap", source)
        elif source := volume.get("secret"):
            data = await _data(api, pod, "secret", source | {"name": source["secretName"]})
        else:
            raise LookupError("the test cluster mounts only configMap, secret and emptyDir volumes")
        for item in source.get("items") or [{"key": key, "path": key} for key in data]:
            if item["key"] in data:
                path = folder / item["path"]
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data[item["key"]])
                path.chmod(item.get("mode", source["defaultMode"]))
            elif not source.get("optional"):
                raise LookupError(f"references non-existent key: {item['key']}")
    except LookupError as error:
        message = f'MountVolume.SetUp failed for volume "{volume["name"]}" : {error.args[0]}'
        raise Waiting("ContainerCreating", message, event="FailedMount") from None


async def _value_from(api: Api, pod: dict, source: dict) -> str | None:
    if "fieldRef" in source:
        return field(pod, source["fieldRef"]["fieldPath"])
    for kind, title in (("secret", "Secret"), ("configMap", "ConfigMap")):
        if reference := source.get(f"{kind}KeyRef"):
            data, key = await _data(api, pod, kind, reference), reference["key"]
            if key in data:
                return data[key].decode()
            if reference.get("optional"):
                return None
            raise LookupError(f"couldn't find key {key} in {title} {pod['metadata']['namespace']}/{reference['name']}")
    raise LookupError(f"the test cluster does not support {', '.join(source)}")


async def _data(api: Api, pod: dict, kind: str, reference: dict) -> dict[str, bytes]:
    kind, name = kind.lower(), reference["name"]
    found = await api.request("GET", f"/api/v1/namespaces/{pod['metadata']['namespace']}/{kind}s/{name}")
    if found is None:
        if reference.get("optional"):
            return {}
        raise LookupError(f'{kind} "{name}" not found')
    text, encoded = (
        ({}, found.get("data", {})) if kind == "secret" else (found.get("data", {}), found.get("binaryData", {}))
    )
    return {key: value.encode() for key, value in text.items()} | {
        key: base64.b64decode(value) for key, value in encoded.items()
    }
