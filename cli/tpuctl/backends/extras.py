"""The optional parts of the install."""

import shlex
import sys
from importlib.util import find_spec

from tpuctl import __version__
from tpuctl.spec.errors import TpuctlError

_MODULES = {
    "workload": ("jax", "flax", "grain", "tokenizers"),
    "tpu": ("libtpu",),
    "profile": ("xprof", "matplotlib"),
    "serve": ("fastapi", "uvicorn", "prometheus_client"),
}


def require_extra(extra: str, purpose: str, *also: str) -> None:
    """Looks for the packages without importing them."""
    if not all(map(find_spec, (*_MODULES[extra], *also))):
        fix = f"Run: {_install_command(extra)}"
        raise TpuctlError(f"{purpose} needs the extra tpuctl[{extra}], which is not installed.", fix)


def _install_command(extra: str) -> str:
    """In this environment the installed tpuctl meets the requirement, so it needs no checkout, wheel or index entry."""
    # uv's environments have no pip.
    pip = [sys.executable, "-m", "pip", "install"]
    uv = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*(pip if find_spec("pip") else uv), f"tpuctl[{extra}]=={__version__}"])
