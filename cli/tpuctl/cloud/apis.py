"""Google's clients: their credentials, addresses and retries, and their errors as ours."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from typing import Any

import google.auth
import requests
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth.exceptions import GoogleAuthError, TransportError
from google.auth.transport.requests import Request

from tpuctl.spec.errors import TpuctlError

MADE_BY = {"made-by": "tpuctl"}  # the label of all that we make
LOG_IN = "Run `gcloud auth application-default login`."
# Without the second, Kubernetes knows a service account only by its number.
_SCOPES = ("https://www.googleapis.com/auth/cloud-platform", "https://www.googleapis.com/auth/userinfo.email")
_CALL_SECONDS = 60
_STOCK_OUT = re.compile(
    r"STOCKOUT|RESOURCE_POOL_EXHAUSTED|enough resources|no more capacity|insufficient capacity", re.I
)


class CloudError(TpuctlError):
    """`status` is HTTP's, or 0 where no service answered."""

    def __init__(self, message: str, fix: str = "", status: int = 0, reason: str = "") -> None:
        super().__init__(message, fix)
        self.status, self.reason = status, reason


@functools.cache
def _default() -> tuple[Any, str | None]:
    try:
        return google.auth.default(_SCOPES)
    except GoogleAuthError as error:
        raise CloudError(f"No Google credentials were found: {str(error).partition(' To set up')[0]}", LOG_IN) from None


def credentials() -> Any:
    return _default()[0]


def default_project() -> str | None:
    return _default()[1] or credentials().quota_project_id


def fresh_credentials() -> Any:
    with Api("oauth2", "", "").calling():
        credentials().refresh(Request())
    return credentials()


def endpoint(service: str) -> str:
    """The variable is gcloud's."""
    given = os.environ.get(f"CLOUDSDK_API_ENDPOINT_OVERRIDES_{service.upper()}")
    return re.sub(r"(?<=\w)/.*", "", given) if given else f"https://{service}.googleapis.com"


def _said(error: exceptions.GoogleAPICallError) -> tuple[str, str]:
    """The service's own words, without the request's URL, and the reason that it gave for programs."""
    reason = next((each["reason"] for each in error.details if isinstance(each, dict) and "reason" in each), "")
    return re.sub(r"^[A-Z]+ https?://\S+: ", "", str(error.message)), reason


def _is_passing(error: Exception) -> bool:
    if isinstance(error, exceptions.TooManyRequests):  # It also stands for a TPU quota, which waiting does not mend.
        return _said(error)[1] == "RATE_LIMIT_EXCEEDED"
    return isinstance(error, exceptions.ServerError | requests.ConnectionError | requests.Timeout | TransportError)


RETRY = Retry(_is_passing, initial=0.5, maximum=4, timeout=15)


class Api:
    """One service in one project. `role` is the one that allows all that we ask of it."""

    def __init__(self, service: str, role: str, project: str, client: type | None = None) -> None:
        self.service, self.role, self.project = service, role, project
        options = {"api_endpoint": endpoint(service)}
        self._client = client and client(credentials=credentials(), transport="rest", client_options=options)

    def call(self, method: str, **request: Any) -> Any:
        with self.calling():
            return getattr(self._client, method)(request=request, retry=RETRY, timeout=_CALL_SECONDS)

    def find(self, method: str, **request: Any) -> Any:
        """None if there is no such thing."""
        with ignoring(404):
            return self.call(method, **request)
        return None

    def pages(self, method: str, **request: Any) -> list[Any]:
        with self.calling():
            return list(self.call(method, **request).pages)

    def complete(self, method: str, **request: Any) -> Any:
        """Starts a long operation, and returns its result."""
        with self.calling():
            return self.call(method, **request).result(timeout=None, retry=RETRY)

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        try:
            yield
        except exceptions.GoogleAPICallError as error:
            raise self.refusal(int(error.code or 500), *_said(error)) from error
        except (exceptions.RetryError, requests.RequestException, TransportError) as error:
            cause = getattr(error, "cause", error)
            raise CloudError(f"{endpoint(self.service)} does not answer: {cause}", "Try again later.") from error
        except GoogleAuthError as error:
            raise CloudError(f"Your Google credentials do not work: {error.args[0]}", LOG_IN, 401) from error

    def refusal(self, status: int, message: str, reason: str = "") -> CloudError:
        text = f"Google Cloud ({self.service}) says: {message.strip()}"
        return CloudError(text, self._fix(status, message, reason), status, reason)

    def _fix(self, status: int, message: str, reason: str) -> str:
        project = self.project
        if status == 401:
            return LOG_IN
        if reason == "SERVICE_DISABLED":
            return f"Enable it: gcloud services enable {self.service}.googleapis.com --project {project}"
        if reason == "USER_PROJECT_DENIED" or "quota project" in message:
            return f"Run: gcloud auth application-default set-quota-project {project}"
        if "BILLING" in reason or "billing" in message.lower():
            return f"Run: gcloud billing projects link {project} --billing-account ACCOUNT"
        if _STOCK_OUT.search(message):
            return "The zone is out of stock. Try again later, or another zone or kind of capacity."
        if "quota" in message.lower():
            quotas = f"https://console.cloud.google.com/iam-admin/quotas?project={project}"
            return f"Free some, ask for less, or raise the quota: {quotas}"
        if status == 403:
            return f"Check the project's id, or have its owner run: {grant_command(project, 'user:YOU', self.role)}"
        return ""


def grant_command(project: str, member: str, role: str) -> str:
    return f"gcloud projects add-iam-policy-binding {project} --member {member} --role {role}"


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except CloudError as error:
        if error.status not in statuses:
            raise
