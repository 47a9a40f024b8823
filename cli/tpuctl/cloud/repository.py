"""The Artifact Registry repository that holds the workload's image."""

from google.cloud import artifactregistry_v1

from tpuctl.cloud.apis import Api, ignoring

_NAME = "tpuctl"


class Repository:
    def __init__(self, project: str, region: str) -> None:
        client = artifactregistry_v1.ArtifactRegistryClient
        self._api = Api("artifactregistry", "roles/artifactregistry.admin", project, client)
        self._parent = f"projects/{project}/locations/{region}"
        self.usual_address = f"{region}-docker.pkg.dev/{project.replace(':', '/')}/{_NAME}"

    def address(self) -> str | None:
        """None if there is no such repository."""
        found = self._api.find("get_repository", name=f"{self._parent}/repositories/{_NAME}")
        return None if found is None else found.registry_uri or self.usual_address

    def create(self) -> None:
        repository = {"format_": "DOCKER", "description": "The image of tpuctl's workload."}
        with ignoring(409):
            self._api.complete("create_repository", parent=self._parent, repository_id=_NAME, repository=repository)
