"""Slices, computed from their generation and topology."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from tpuctl.spec.errors import InputError, listed, suggest

GIB = 2**30
MAX_EMULATED_DEVICES = 256

type Topology = tuple[int, ...]


@dataclass(frozen=True)
class Generation:
    """Its figures are those of a whole chip."""

    name: str
    cores_per_chip: int  # what a slice's name counts
    gke_accelerator: str
    machine_family: str
    hbm_bytes: int
    peak_flops: float  # bfloat16
    topologies: tuple[Topology, ...]  # the shapes that are not made of 4x4x4 cubes
    max_chips: int
    reserved_hbm_bytes: int  # that the compiler leaves to the runtime
    matrix_unit: int  # its side
    # In bytes a second: memory, one direction of one link between chips, and a chip's share of the network.
    hbm_bandwidth: float
    link_bandwidth: float
    network_bandwidth: float
    devices_per_chip: int = 1  # as JAX shows them; each has an equal part of the memory and of the FLOPs
    needs_placement_policy: bool = False  # for a pool of several hosts

    @property
    def usable_hbm_bytes(self) -> int:
        """Of one device."""
        return (self.hbm_bytes - self.reserved_hbm_bytes) // self.devices_per_chip

    @cached_property
    def one_device(self) -> "Generation":
        """With a device's part of each figure."""
        parts = self.devices_per_chip
        return replace(
            self,
            devices_per_chip=1,
            hbm_bytes=self.hbm_bytes // parts,
            reserved_hbm_bytes=self.reserved_hbm_bytes // parts,
            peak_flops=self.peak_flops / parts,
            hbm_bandwidth=self.hbm_bandwidth / parts,
            link_bandwidth=self.link_bandwidth / parts,
            network_bandwidth=self.network_bandwidth / parts,
        )

    @property
    def dimensions(self) -> int:
        return len(self.topologies[0])


_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
# docs/planning.md names the sources.
_V4 = (1290 * 2**20, 128, 1200e9, 45e9, 6.25e9)
_V5E = (260 * 2**20, 128, 819e9, 50e9, 3.125e9)
_V5P = (0, 128, 2765e9, 100e9, 6.25e9)
_V6E = (775 * 2**20, 256, 1638e9, 100e9, 12.5e9)
_TPU7X = (2 * 1294 * 2**20, 256, 7380e9, 100e9, 12.5e9)

GENERATIONS = {
    generation.name: generation
    for generation in (
        Generation("v4", 2, "tpu-v4-podslice", "ct4p-hightpu", 32 * GIB, 275e12, _BELOW_A_CUBE, 4096, *_V4),
        Generation("v5e", 1, "tpu-v5-lite-podslice", "ct5lp-hightpu", 16 * GIB, 197e12, _FLAT, 256, *_V5E),
        Generation("v5p", 2, "tpu-v5p-slice", "ct5p-hightpu", 95 * GIB, 459e12, _BELOW_A_CUBE, 6144, *_V5P),
        Generation("v6e", 1, "tpu-v6e-slice", "ct6e-standard", 32 * GIB, 918e12, _FLAT, 256, *_V6E),
        Generation(
            *("tpu7x", 2, "tpu7x", "tpu7x-standard", 192 * GIB, 2307e12, ((1, 1, 1), *_BELOW_A_CUBE), 9216, *_TPU7X),
            devices_per_chip=2,
            needs_placement_policy=True,
        ),
    )
}


@dataclass(frozen=True)
class Slice:
    """`count` slices of one shape. `chips`, `devices` and `hosts` are those of one slice.

    Kubernetes and prices count chips; JAX and the mesh count devices.
    """

    name: str
    platform: Literal["tpu", "cpu", "gpu"]
    chips: int
    chips_per_host: int
    count: int = 1
    generation: Generation | None = None
    topology: str | None = None

    @property
    def hosts(self) -> int:
        return self.chips // self.chips_per_host

    @property
    def total_hosts(self) -> int:
        return self.hosts * self.count

    @property
    def total_chips(self) -> int:
        return self.chips * self.count

    @property
    def devices_per_chip(self) -> int:
        return self.generation.devices_per_chip if self.generation else 1

    @property
    def devices(self) -> int:
        return self.chips * self.devices_per_chip

    @property
    def devices_per_host(self) -> int:
        return self.chips_per_host * self.devices_per_chip

    @property
    def total_devices(self) -> int:
        return self.devices * self.count

    @property
    def placement_policy(self) -> str | None:
        """The workload policy that its node pools are made with. The name is XPK's, so that its clusters match."""
        if self.generation and self.generation.needs_placement_policy and self.hosts > 1:
            return f"{self.name}-{self.topology}-placement-policy"
        return None

    @property
    def machine_type(self) -> str | None:
        return f"{self.generation.machine_family}-{self.chips_per_host}t" if self.generation else None

    @property
    def has_two_host_shapes(self) -> bool:
        return self.topology == "2x4" and self.count == 1

    def __str__(self) -> str:
        return self.name if self.count == 1 else f"{self.count} × {self.name}"


class SliceError(InputError):
    """`field` names the key of the slice's long form that is at fault."""

    def __init__(self, field: str, message: str, fix: str) -> None:
        super().__init__(message, fix)
        self.field = field


def device_word(devices_per_chip: int) -> str:
    """What messages call one place in the mesh."""
    return "chip" if devices_per_chip == 1 else "device"


def resolve_slice(name: str, count: int = 1, topology: str | None = None, chips_per_host: int | None = None) -> Slice:
    spelled = name.lower().replace("v5litepod-", "v5e-")
    match = re.fullmatch(r"([a-z0-9]+)-([1-9][0-9]{0,5})", spelled)
    if not match or match[1] not in (*GENERATIONS, "cpu", "gpu"):
        known = [shape.name for shape in common_slices()] + ["cpu-1", "cpu-8", "gpu-1"]
        meant = re.sub(r"^(tpu-?)?v?7x?-|^ironwood-", "tpu7x-", spelled)
        fix = suggest(meant, known, "`tpuctl slices` lists them; `cpu-N` and `gpu-N` run on this machine.")
        raise SliceError("type", f"`{name}` is not a slice.", fix)
    kind, size = match[1], int(match[2])
    if kind in GENERATIONS:
        return _tpu_slice(GENERATIONS[kind], size, count, topology, chips_per_host)
    if topology:
        raise SliceError("topology", f"{spelled} has no topology.", "Remove it; only TPU slices have one.")
    if size * count > MAX_EMULATED_DEVICES:
        raise SliceError("type", f"{size * count} {kind} devices are too many.", f"Use at most {MAX_EMULATED_DEVICES}.")
    shape = Slice(spelled, "cpu" if kind == "cpu" else "gpu", size, chips_per_host or size, count)
    _check_host_shape(shape, divisors(size))
    return shape


def common_slices() -> list[Slice]:
    """The slices whose chips are a power of two. Other multiples of 64 chips are valid on v4, v5p and tpu7x."""
    return [
        _tpu_slice(generation, chips * generation.cores_per_chip, 1, None, None)
        for generation in GENERATIONS.values()
        for chips in (2**power for power in range(14))
        if _topologies(generation, chips)
    ]


def divisors(number: int) -> list[int]:
    small = [candidate for candidate in range(1, math.isqrt(number) + 1) if number % candidate == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _tpu_slice(generation: Generation, size: int, count: int, topology: str | None, per_host: int | None) -> Slice:
    name = f"{generation.name}-{size}"
    chips, odd_cores = divmod(size, generation.cores_per_chip)
    shapes = [] if odd_cores else ["x".join(map(str, sides)) for sides in _topologies(generation, chips)]
    if not shapes:
        sizes = [
            n * generation.cores_per_chip for n in range(1, generation.max_chips + 1) if _topologies(generation, n)
        ]
        closest = sorted(sorted(sizes, key=lambda other: abs(math.log(other / size)))[:2])
        counted = " (the number counts cores, two a chip)" if generation.cores_per_chip == 2 else ""
        fix = f"The nearest are {listed((f'{generation.name}-{other}' for other in closest), 'and')}{counted}."
        raise SliceError("type", f"there is no {name}.", fix)
    if topology and topology not in shapes:
        message = f"`{topology}` is not a topology of the {chips} chips of {name}."
        raise SliceError("topology", message, f"Use {listed(shapes[:6])}, or leave it out.")
    topology = topology or shapes[0]
    host_shapes = [8, 4] if topology == "2x4" else [min(chips, 4)]
    default = host_shapes[-1] if count > 1 else host_shapes[0]
    shape = Slice(name, "tpu", chips, per_host or default, count, generation, topology)
    _check_host_shape(shape, host_shapes)
    if count > 1 and shape.hosts == 1:
        fix = "Set `chips_per_host: 4`." if topology == "2x4" else "Use one larger slice, or slices of 8 chips or more."
        raise SliceError("count", f"multislice needs slices of several hosts, and this {name} has one.", fix)
    return shape


def _topologies(generation: Generation, chips: int) -> list[Topology]:
    """Every valid shape of so many chips, the most compact first."""
    if small := [sides for sides in generation.topologies if math.prod(sides) == chips]:
        return small
    if generation.dimensions == 2 or chips % 64 or chips > generation.max_chips:
        return []
    cubes = chips // 64
    shapes = [
        (4 * x, 4 * y, 4 * (cubes // x // y))
        for x in divisors(cubes)
        for y in divisors(cubes // x)
        if x <= y <= cubes // x // y
    ]
    return sorted(shapes, key=sum)


def _check_host_shape(shape: Slice, allowed: list[int]) -> None:
    if shape.chips_per_host not in allowed:
        message = f"{shape.name} does not come in hosts of {shape.chips_per_host} chips."
        raise SliceError("chips_per_host", message, f"Use {listed(allowed)}.")
