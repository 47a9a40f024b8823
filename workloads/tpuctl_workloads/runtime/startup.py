"""Joining the other hosts, and making sure of the devices."""

import logging
import resource
import signal
import sys
from functools import partial

import jax

from tpuctl.spec.errors import TpuctlError
from tpuctl.spec.host import Host
from tpuctl.spec.slices import Slice
from tpuctl_workloads.runtime.failures import WrongDevicesError

log = logging.getLogger(__name__)

_LOOPBACK = "127.0.0.1"
_DEVICE_KINDS = {
    "v4": ("TPU v4",),
    "v5e": ("TPU v5 lite", "TPU v5e"),
    "v5p": ("TPU v5", "TPU v5p"),
    "v6e": ("TPU v6 lite", "TPU v6e"),
}
# The chips are there but still held, as they can be just after an earlier pod.
_STILL_HELD = ("already in use", "iommu group", "resource busy")


def start_jax(slice_: Slice, host: Host) -> None:
    if host.hosts > 1:
        _join(slice_, host)
    try:
        devices = jax.devices()
    except (RuntimeError, AssertionError) as error:
        if any(fragment in str(error) for fragment in _STILL_HELD):
            raise TpuctlError(
                f"The chips are held by another process: {error}", "End it, or replace the node."
            ) from error
        cause = str(error).partition(" (set JAX_PLATFORMS")[0] or "none is visible"
        fix = (
            "Run where the slice is, with JAX built for it (`tpuctl[tpu]`); to try the recipe here, use `slice: cpu-N`."
        )
        raise WrongDevicesError(
            f"The recipe names {slice_}, and JAX found no {slice_.platform.upper()}: {cause}", fix
        ) from error
    check_devices(slice_, devices[0].device_kind, len(devices), jax.local_device_count())
    log.info(
        "Host %d of %d has %d of %d %s devices.",
        host.index,
        host.hosts,
        jax.local_device_count(),
        len(devices),
        devices[0].device_kind,
    )


def check_devices(slice_: Slice, kind: str, count: int, local_count: int) -> None:
    right_kind = not slice_.generation or kind in _DEVICE_KINDS[slice_.generation.name]
    if not right_kind or (count, local_count) != (slice_.total_chips, slice_.chips_per_host):
        message = (
            f"The recipe names {slice_}: {slice_.total_chips} chips, {slice_.chips_per_host} a host. "
            f"JAX found {count} of kind {kind}, {local_count} on this host."
        )
        raise WrongDevicesError(message, "Make `slice` and its `chips_per_host` match the hardware.")


def peak_memory_bytes() -> int:
    """Of the fullest chip on this host. CPU devices keep no count, so there it is the process's."""
    peaks = [stats["peak_bytes_in_use"] for device in jax.local_devices() if (stats := device.memory_stats())]
    return max(
        peaks, default=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    )


def _join(slice_: Slice, host: Host) -> None:
    on_loopback = host.coordinator.startswith(_LOOPBACK)
    log.info("Joining %d hosts at %s.", host.hosts, host.coordinator)
    jax.distributed.initialize(
        host.coordinator,
        host.hosts,
        host.index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=host.coordinator if on_loopback else None,
    )
    # JAX has just taken SIGTERM as a notice of preemption, which nothing here would act on.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if on_loopback and slice_.platform == "cpu":
        _keep_collectives_on_loopback()


def _keep_collectives_on_loopback() -> None:
    """Gloo listens at whatever the machine's name resolves to, and JAX has no public setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    assert distributed.global_state.client
    collectives = _jax.make_gloo_tcp_collectives(distributed.global_state.client, hostname=_LOOPBACK)
    xla_bridge.register_backend_factory("cpu", partial(xla_bridge.make_cpu_client, collectives), fail_quietly=False)
