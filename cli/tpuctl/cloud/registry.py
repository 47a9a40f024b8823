"""Asking a container registry about an image."""

import re

import requests

from tpuctl.spec.errors import InputError, TpuctlError
from tpuctl.spec.host import LOOPBACK

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_NAME = re.compile(r"(?P<host>[^/]*[.:][^/]*|localhost)/(?P<path>[^:@]+)(:(?P<tag>[^@]+))?(@(?P<digest>.+))?")
_GOOGLES = re.compile(r"([\w-]+\.)?gcr\.io|[\w-]+\.pkg\.dev")


class NoSuchImage(InputError):
    def __init__(self, image: str) -> None:
        super().__init__(f"Its registry does not have {image}.", "Check its name, or run: tpuctl image build --push")


def googles_host(image: str) -> str | None:
    """The image's registry, if it is Google's. No other is sent Google credentials."""
    return host if _GOOGLES.fullmatch(host := image.partition("/")[0]) else None


def _is_on_this_machine(image: str) -> bool:
    return image.partition("/")[0].partition(":")[0] in (LOOPBACK, "localhost")


def digest_of(image: str) -> str | None:
    """None if the registry does not say. Raises NoSuchImage if it says that it has none."""
    if not (name := _NAME.fullmatch(image)):
        return None
    scheme = "http" if _is_on_this_machine(image) else "https"
    url = f"{scheme}://{name['host']}/v2/{name['path']}/manifests/{name['digest'] or name['tag'] or 'latest'}"
    headers = {"Accept": ", ".join(_MANIFESTS)}
    try:
        if googles_host(image):
            from tpuctl.cloud.apis import fresh_credentials

            headers["Authorization"] = f"Bearer {fresh_credentials().token}"
        response = requests.head(url, headers=headers, timeout=15)
    except (requests.RequestException, TpuctlError):
        return None
    if response.status_code == 404:
        raise NoSuchImage(image)
    return response.headers.get("Docker-Content-Digest") if response.ok else None


def pinned(image: str) -> str:
    """With its digest, where the registry is one that we can log in to; so all hosts and attempts run the same."""
    digest = digest_of(image) if googles_host(image) or _is_on_this_machine(image) else None
    return f"{image}@{digest}" if digest and "@" not in image else image
