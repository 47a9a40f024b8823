"""A bucket itself, and who may write to it. `store` has what is in it."""

import os
import re
from typing import Any

from google.cloud import storage

from tpuctl.cloud.apis import RETRY, Api, credentials, endpoint, ignoring
from tpuctl.cloud.project import AFTER_CONFLICT
from tpuctl.spec.errors import InputError
from tpuctl.spec.locations import GCS

WRITER = "roles/storage.objectUser"
_WRITING_ROLES = (WRITER, "roles/storage.objectAdmin", "roles/storage.admin")


def storage_endpoint() -> str:
    emulator = not os.environ.get("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE") and os.environ.get("STORAGE_EMULATOR_HOST")
    return emulator or endpoint("storage")


def bucket_name(output: str) -> str:
    name = output.removeprefix(GCS).partition("/")[0]
    if not output.startswith(GCS):
        raise InputError(
            f"The runs' place, `{output}`, is not in a bucket.", "Run `tpuctl init --output gs://BUCKET/runs`."
        )
    if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", name):
        raise InputError(f"`{name}` cannot name a bucket.", "Use three or more lower-case letters, digits and hyphens.")
    return name


class Bucket:
    def __init__(self, output: str, project: str | None) -> None:
        self.name = bucket_name(output)
        self._api = Api("storage", "roles/storage.admin", project or "PROJECT")
        self._client = storage.Client(project, credentials(), client_options={"api_endpoint": storage_endpoint()})
        self._bucket = self._client.bucket(self.name)

    def __str__(self) -> str:
        return f"{GCS}{self.name}"

    def look_up(self) -> Any:
        """None if there is none."""
        with self._api.calling():
            return self._client.lookup_bucket(self.name, retry=RETRY)

    def create(self, region: str) -> None:
        # Workload Identity's principals are only known to buckets with uniform access.
        self._bucket.iam_configuration.uniform_bucket_level_access_enabled = True
        self._bucket.iam_configuration.public_access_prevention = "enforced"
        # Otherwise every pruned checkpoint is paid for another week.
        self._bucket.soft_delete_policy.retention_duration_seconds = 0
        with self._api.calling():
            self._client.create_bucket(self._bucket, location=region, retry=RETRY)

    def writers(self) -> set[str] | None:
        """By the bucket's own policy. None if we may not look."""
        with ignoring(403, 404), self._api.calling():
            policy = self._bucket.get_iam_policy(requested_policy_version=3, retry=RETRY)
            return {member for each in policy.bindings if each["role"] in _WRITING_ROLES for member in each["members"]}
        return None

    @AFTER_CONFLICT
    def set_writer(self, member: str, may_write: bool) -> None:
        with self._api.calling():
            policy = self._bucket.get_iam_policy(requested_policy_version=3, retry=RETRY)
            for binding in policy.bindings:
                if binding["role"] == WRITER and not binding.get("condition"):
                    binding["members"] = set(binding["members"]) - {member}
            policy.bindings += [{"role": WRITER, "members": {member}}] * may_write
            policy.version = 3
            self._bucket.set_iam_policy(policy, retry=RETRY)

    def grant_command(self, member: str) -> str:
        return f"gcloud storage buckets add-iam-policy-binding {self} --role {WRITER} --member {member}"
