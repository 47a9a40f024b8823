"""A recipe's `secrets` on TPU VMs, which Secret Manager holds."""

from google.cloud import secretmanager_v1

from tpuctl.cloud.apis import Api

ACCESSOR = "roles/secretmanager.secretAccessor"


def secret_id(reference: str) -> str:
    """`huggingface/token` is `huggingface-token`."""
    return reference.replace("/", "-").replace(".", "_")


class Secrets:
    def __init__(self, project: str) -> None:
        self._api = Api("secretmanager", ACCESSOR, project, secretmanager_v1.SecretManagerServiceClient)

    def _latest(self, reference: str) -> str:
        return f"projects/{self._api.project}/secrets/{secret_id(reference)}/versions/latest"

    def exists(self, reference: str) -> bool:
        return self._api.find("get_secret_version", name=self._latest(reference)) is not None

    def value(self, reference: str) -> str:
        data = self._api.call("access_secret_version", name=self._latest(reference)).payload.data
        return str(data.decode(errors="replace")).rstrip("\r\n")

    def commands_to_make(self, reference: str, member: str) -> str:
        flags = f"{secret_id(reference)} --project {self._api.project}"
        grant = f"gcloud secrets add-iam-policy-binding {flags} --member {member} --role {ACCESSOR}"
        return f"gcloud secrets create {flags} --data-file FILE && {grant}"
