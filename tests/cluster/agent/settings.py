"""What the agent is told by whoever starts it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    api_url: str
    token: str
    certificate: str
    key: str
    port: int
    health_port: int
    pods_folder: str
    images_file: str  # JSON, name to Image; read at every pull
    forwarded_ports: list[int]  # of the host's loopback, which pods find on their own loopback
    bwrap: str


@dataclass(frozen=True)
class Image:
    env: dict[str, str]
    paths: list[str]  # of the host, visible read-only beside its system folders
    entrypoint: list[str]
    user: int
