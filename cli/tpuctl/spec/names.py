"""Names of runs, which must also be able to name pods."""

import hashlib
import re

from tpuctl.spec.slices import Slice

REPLICATED_JOB = "slice"
LATEST = "latest"
_DNS_LABEL_LENGTH = 63
_POD_SUFFIX = "-xxxxx"


def name_limit(slice_: Slice) -> int:
    """The longest JobSet name whose last pod still has a valid name."""
    return _DNS_LABEL_LENGTH - len(f"-{REPLICATED_JOB}-{slice_.count - 1}-{slice_.hosts - 1}{_POD_SUFFIX}")


def name_mistake(name: str, slice_: Slice) -> tuple[str, str] | None:
    """What is wrong with a name, and the fix."""
    limit = name_limit(slice_)
    if name == LATEST:
        return f"`{LATEST}` always means the newest run.", "Choose another name."
    if len(name) > limit:
        return f"{len(name)} characters are too many for the pods of {slice_}.", f"Use at most {limit}."
    if not re.fullmatch(r"[a-z]([a-z0-9-]*[a-z0-9])?", name):
        fix = f"Use lower-case letters, digits and hyphens, with a letter first: `{as_name(name)}`, say."
        return f"`{name}` cannot name a pod.", fix
    return None


def as_name(text: str) -> str:
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
    if not name[:1].isalpha() or name == LATEST:
        name = f"run-{name}"
    return name[:40].rstrip("-")


def jobset_name(run: str, slice_: Slice, resume: int = 0) -> str:
    """The run's name, shortened with a stable hash where its timestamp takes it past the limit."""
    limit = name_limit(slice_)
    run += f"-r{resume}" if resume else ""
    if len(run) <= limit:
        return run
    digest = hashlib.sha256(run.encode()).hexdigest()[:8]
    return f"{run[: limit - len(digest) - 1].rstrip('-')}-{digest}"


def service_name(run: str, slice_: Slice) -> str:
    """Of a server, and the same after a resume. JobSet's own headless Service has the JobSet's name."""
    return f"{jobset_name(run, slice_)}-api"
