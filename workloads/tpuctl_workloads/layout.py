"""The mesh, and the shardings of arrays on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tpuctl.spec.mesh import AXES
from tpuctl.spec.shapes import round_up
from tpuctl.spec.sharding import BATCH, HEADS, TPU_LANES, Axes, mesh_axes, size_of

DEVICE_KINDS = {
    "v4": ("TPU v4",),
    "v5e": ("TPU v5 lite", "TPU v5e"),
    "v5p": ("TPU v5", "TPU v5p"),
    "v6e": ("TPU v6 lite", "TPU v6e"),
    "tpu7x": ("TPU7x",),
}


@dataclass(frozen=True)
class Layout:
    mesh: Mesh
    # Runs the TPU's kernels in Pallas' interpreter, to test their numbers without a TPU.
    interpret_tpu_kernels: bool = False

    @classmethod
    def of(cls, devices: Sequence[Any], axes: Mapping[str, int], slices: int = 1) -> "Layout":
        """`axes` describe one slice. Slices multiply `data`, so only gradients cross between them."""
        sizes = [axes.get(axis, 1) for axis in AXES]
        across = [slices if axis == "data" else 1 for axis in AXES]
        if devices[0].platform != "tpu":
            in_order = sorted(devices, key=lambda device: (device.process_index, device.id))
            grid = np.array(in_order).reshape(np.multiply(sizes, across))
        elif slices > 1:
            grid = mesh_utils.create_hybrid_device_mesh(sizes, across, devices, allow_split_physical_axes=True)
        else:
            grid = mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True)
        return cls(Mesh(grid, AXES))

    @property
    def uses_tpu_kernels(self) -> bool:
        return self.interpret_tpu_kernels or self.mesh.devices.flat[0].platform == "tpu"

    @property
    def is_on_cpus(self) -> bool:
        return self.mesh.devices.flat[0].platform == "cpu"

    @property
    def generation(self) -> str | None:
        kind = self.mesh.devices.flat[0].device_kind
        return next((name for name, kinds in DEVICE_KINDS.items() if kind in kinds), None)

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, P())

    def size(self, axes: Sequence[str]) -> int:
        return size_of(self.mesh.shape, axes)

    def padded_rows(self, rows: int) -> int:
        return round_up(rows, self.size(BATCH))

    def padded_length(self, length: int) -> int:
        return round_up(length, math.lcm(self.size(HEADS), TPU_LANES if self.uses_tpu_kernels else 1))

    def mesh_axes(self, axes: Axes, shape: Sequence[int]) -> list[tuple[str, ...]]:
        return mesh_axes(self.mesh.shape, axes, shape)

    def spec(self, axes: Axes, shape: Sequence[int]) -> P:
        return P(*(taken or None for taken in self.mesh_axes(axes, shape)))

    def sharding(self, axes: Axes, shape: Sequence[int]) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(axes, shape))

    def constrain(self, array: jax.Array, *axes: str | None) -> jax.Array:
        return jax.lax.with_sharding_constraint(array, self.sharding(axes, array.shape))

    def per_shard(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        # Pallas kernels do not say how their outputs vary over the mesh, so that check is off.
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
