"""fake-gcs-server on loopback, and the variables that point Google's clients at it."""

import contextlib
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from google.auth.credentials import AnonymousCredentials
from google.cloud import storage

from tests.cluster import tools
from tests.cluster.processes import Server, free_ports

PROJECT = "test-project"
CLOSED_PORT = "127.0.0.1:1"

# Without these, JAX, libtpu, google-auth, gcsfs and TensorStore ask a cloud metadata address.
NO_METADATA_ENV = {
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "GCE_METADATA_HOST": CLOSED_PORT,
    "GCE_METADATA_IP": CLOSED_PORT,
    "GCE_METADATA_ROOT": CLOSED_PORT,
}


@dataclass(frozen=True)
class Gcs:
    port: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    @property
    def env(self) -> dict[str, str]:
        return NO_METADATA_ENV | {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            # Otherwise gcsfs asks for each bucket's layout over gRPC, which the emulator does not serve.
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            # Orbax would ask Google the same if it found a developer's own credentials, so hide those.
            "CLOUDSDK_CONFIG": "/nonexistent",
            "GOOGLE_APPLICATION_CREDENTIALS": "",
        }

    def client(self) -> storage.Client:
        return storage.Client(PROJECT, AnonymousCredentials(), client_options={"api_endpoint": self.url})

    def new_bucket(self) -> str:
        return self.client().create_bucket(f"test-{uuid.uuid4().hex[:8]}").name


@contextlib.contextmanager
def start_gcs(folder: Path) -> Iterator[Gcs]:
    program = tools.fake_gcs_server()
    gcs = Gcs(*free_ports(1))
    with Server(
        folder / "fake-gcs-server.log",
        program,
        "-scheme=http",
        "-host=127.0.0.1",
        f"-port={gcs.port}",
        f"-external-url={gcs.url}",
        f"-public-host=127.0.0.1:{gcs.port}",
        "-backend=memory",
    ) as server:
        server.wait_until_serving(f"{gcs.url}/_internal/healthcheck")
        yield gcs
