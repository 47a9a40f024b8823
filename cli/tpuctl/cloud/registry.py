"""Asking a container registry whether it has an image."""

import re

import requests

from tpuctl.spec.host import LOOPBACK

_MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_NAME = re.compile(r"(?P<host>[^/]*[.:][^/]*|localhost)/(?P<path>[^:@]+)(:(?P<tag>[^@]+))?(@(?P<digest>.+))?")
_GOOGLES = re.compile(r"([\w-]+\.)?gcr\.io|[\w-]+\.pkg\.dev")


def has_image(image: str) -> bool | None:
    """None if the registry does not say. Only Google's registries are sent the user's Google credentials."""
    if not (name := _NAME.fullmatch(image)):
        return None
    scheme = "http" if name["host"].partition(":")[0] in (LOOPBACK, "localhost") else "https"
    url = f"{scheme}://{name['host']}/v2/{name['path']}/manifests/{name['digest'] or name['tag'] or 'latest'}"
    from google import auth
    from google.auth.transport.requests import AuthorizedSession

    try:
        session = requests.Session()
        if _GOOGLES.fullmatch(name["host"]):
            session = AuthorizedSession(auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0])
        status = session.head(url, headers={"Accept": ", ".join(_MANIFESTS)}, timeout=15).status_code
    except (requests.RequestException, auth.exceptions.GoogleAuthError):
        return None
    return {200: True, 404: False}.get(status)
