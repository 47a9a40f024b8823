"""What one device holds of a model and of a batch, on a given mesh."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from tpuctl.spec.shapes import ModelShape, round_up
from tpuctl.spec.sharding import BATCH, HEADS, TPU_LANES, Axes, mesh_axes, size_of, table_axes_in_use
from tpuctl.spec.slices import Slice
from tpuctl.spec.tasks import Lora

_SUBLANES = 8


@dataclass(frozen=True)
class TableUse:
    """A vocabulary table where it meets a batch's tokens, on one device."""

    rows: int
    resting_rows: int
    sharers: int  # devices whose tokens come to these rows

    @property
    def travels(self) -> bool:
        return self.rows > self.resting_rows


@dataclass(frozen=True)
class Shards:
    """Counts are of array elements."""

    shape: ModelShape
    slice: Slice
    axes: Mapping[str, int]  # of one slice
    value_bytes: int  # of the computation
    lora: Lora | None = None
    is_quantized: bool = False

    @cached_property
    def mesh(self) -> dict[str, int]:
        return {**self.axes, "data": self.axes["data"] * self.slice.count}

    @cached_property
    def projections(self) -> dict[str, int]:
        """Each dense projection's features; its other side is the width."""
        shape = self.shape
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        mlp = () if shape.experts else ("gate", "up", "down") if shape.gated_mlp else ("up", "down")
        return {"query": queries, "key": keys, "value": keys, "out": queries} | dict.fromkeys(mlp, shape.mlp_width)

    def _layer_matrices(self) -> Iterator[tuple[tuple[int, ...], Axes]]:
        shape = self.shape
        yield from (((shape.width, features), ("embed", "features")) for features in self.projections.values())
        if shape.experts:
            yield (shape.width, shape.experts), ("embed", None)
            yield from [((shape.experts, shape.width, shape.mlp_width), ("experts", "embed", "features"))] * 3

    def _resting(self, sizes: tuple[int, ...], axes: Axes, layers: int = 1) -> int:
        split = mesh_axes(self.mesh, axes, sizes)
        *outer, left, right = (size // size_of(self.mesh, by) for size, by in zip(sizes, split, strict=True))
        if self.slice.generation:  # A TPU holds an array in tiles, turned whichever way wastes less.
            tiled = min(round_up(a, _SUBLANES) * round_up(b, TPU_LANES) for a, b in ((left, right), (right, left)))
            return layers * math.prod(outer) * tiled
        return layers * math.prod(outer) * left * right

    @cached_property
    def layer_weights(self) -> int:
        """Of all layers' matrices, at rest."""
        return sum(self._resting(sizes, axes, self.shape.layers) for sizes, axes in self._layer_matrices())

    @property
    def layer_bytes(self) -> int:
        """Of those, where they are not trained."""
        return self.layer_weights * (1 if self.is_quantized else self.value_bytes)

    @cached_property
    def rearranged(self) -> int:
        """Experts that a TPU stores with the expert axis innermost, to spare padding, are copied whole in training."""
        if not (self.shape.experts and self.slice.generation):
            return 0
        *_, (sizes, axes) = self._layer_matrices()
        split = mesh_axes(self.mesh, axes, sizes)
        experts, *sides = (size // size_of(self.mesh, by) for size, by in zip(sizes, split, strict=True))
        is_turned = experts % TPU_LANES == 0 and all(side % TPU_LANES for side in sides)
        return 3 * self._resting(sizes, axes, self.shape.layers) * is_turned

    @cached_property
    def gathered_weights(self) -> list[int]:
        """Of each of one layer's matrices, in use."""
        tensor, expert = self.mesh["tensor"], self.mesh["expert"]
        return [
            math.prod(sizes) // (tensor if "features" in axes else 1) // (expert if "experts" in axes else 1)
            for sizes, axes in self._layer_matrices()
        ]

    @cached_property
    def table(self) -> int:
        return self._resting((self.shape.padded_vocab_size, self.shape.width), ("vocab", "embed"))

    @cached_property
    def tables(self) -> int:
        shape = self.shape
        learned = self._resting((shape.max_positions, shape.width), ("vocab", "embed")) * (shape.positions == "learned")
        return self.table * (1 if shape.tie_embeddings else 2) + learned

    @cached_property
    def vectors(self) -> int:
        """Norms and biases, counted as if no axis split them."""
        shape = self.shape
        table_rows = shape.vocab_size * (2 - shape.tie_embeddings) + shape.max_positions * (
            shape.positions == "learned"
        )
        matrices = shape.layers * sum(math.prod(sizes) for sizes, _ in self._layer_matrices())
        return shape.parameters - matrices - table_rows * shape.width

    @cached_property
    def adapter(self) -> int:
        if not (lora := self.lora):
            return 0
        return sum(
            self._resting((size, lora.rank), (axis, None), self.shape.layers)
            for name, features in self.projections.items()
            if name in lora.targets
            for size, axis in ((self.shape.width, "embed"), (features, "features"))
        )

    def rows(self, of_batch: int) -> int:
        return -(-of_batch // size_of(self.mesh, BATCH))

    def length(self, of_sequence: int) -> int:
        return round_up(of_sequence, math.lcm(size_of(self.mesh, HEADS), TPU_LANES if self.slice.generation else 1))

    def tokens(self, rows: int, length: int) -> int:
        """That this device sees inside a layer. Between layers the tensor axis splits them too."""
        return self.rows(rows) * self.length(length) // self.mesh["sequence"]

    @property
    def kv_heads(self) -> int:
        """Of one device, after they are repeated until every device has its own."""
        ways = size_of(self.mesh, HEADS)
        return math.lcm(self.shape.kv_heads, ways) // ways

    def table_use(self, tokens: int) -> TableUse:
        table = (self.shape.padded_vocab_size, self.shape.width)
        token_axes = [axis for axis in (*BATCH, "sequence") if self.mesh[axis] > 1]
        in_use = table_axes_in_use(self.mesh, token_axes, tokens * size_of(self.mesh, token_axes), table)
        resting = mesh_axes(self.mesh, ("vocab", "embed"), table)[0]
        sharers = size_of(self.mesh, [axis for axis in in_use if axis in token_axes])
        return TableUse(table[0] // size_of(self.mesh, in_use), table[0] // size_of(self.mesh, resting), sharers)
