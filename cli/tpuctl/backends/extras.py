"""The optional parts of the install."""

from importlib.util import find_spec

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
        fix = f"In tpuctl's checkout, run: pip install '.[{extra}]'"
        raise TpuctlError(f"{purpose} needs the extra tpuctl[{extra}], which is not installed.", fix)
