"""The decoder's small modules. They declare their weights' shapes; the values are bound later.

A module inside the layer stack declares every layer's weights as one array, and sees one layer's when it is called.
"""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from tpuctl.spec.sharding import Axes
from tpuctl_workloads.kernels.products import project, project_few
from tpuctl_workloads.models.config import DecoderConfig

# `matrix` and `lora_*` weights decay and may rest in bfloat16; `zeros` and `ones` are norms, biases and sinks.
# `int8` is a quantized matrix, and `scale` holds its factors.
type Kind = Literal["matrix", "zeros", "ones", "lora_a", "lora_b", "int8", "scale"]


def weight(shape: tuple[int, ...], axes: Axes, kind: Kind, layers: int | None = None) -> Any:
    if layers:
        shape, axes = (layers, *shape), (None, *axes)
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes, kind=kind)


def matrix(config: DecoderConfig, shape: tuple[int, ...], axes: Axes) -> tuple[Any, Any]:
    """One of each layer, and its scale if it is quantized."""
    layers = config.shape.layers
    if not config.quantized:
        return weight(shape, axes, "matrix", layers), None
    scale = weight((*shape[:-2], shape[-1]), (*axes[:-2], axes[-1]), "scale", layers)
    return weight(shape, axes, "int8", layers), scale


class Norm(nnx.Module):
    def __init__(self, config: DecoderConfig, size: int, layers: int | None = None) -> None:
        self.shape = shape = config.shape
        self.scale = weight((size,), (None,), "zeros" if shape.norm_offset else "ones", layers)
        self.bias = weight((size,), (None,), "zeros", layers) if shape.norm == "layer" else None

    def __call__(self, x: Array) -> Array:
        y = x.astype(jnp.float32)
        if self.shape.norm == "layer":
            y -= y.mean(-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.shape.norm_eps)
        y *= self.scale[...] + self.shape.norm_offset
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class Projection(nnx.Module):
    """Between the residual stream and `features`, which the tensor axis splits; with its adapter, if it has one."""

    def __init__(self, config: DecoderConfig, name: str, features: int, *, bias: bool, to_stream: bool = False) -> None:
        self.config, self.layout, self.name, self.to_stream = config, config.layout, name, to_stream
        layers = config.shape.layers
        ends = [(config.shape.width, "embed"), (features, "features")]
        (inputs, in_axis), (outputs, out_axis) = reversed(ends) if to_stream else ends
        self.resting = config.layout.spec((in_axis, out_axis), (inputs, outputs))
        self.kernel, self.kernel_scale = matrix(config, (inputs, outputs), (in_axis, out_axis))
        self.bias = weight((outputs,), (None if to_stream else out_axis,), "zeros", layers) if bias else None
        lora = config.lora if config.lora and name in config.lora.targets else None
        self.lora_scale = lora.scale if lora else 0.0
        self.lora_a = weight((inputs, lora.rank), (in_axis, None), "lora_a", layers) if lora else None
        self.lora_b = weight((lora.rank, outputs), (None, out_axis), "lora_b", layers) if lora else None

    def __call__(self, x: Array, ranks: Array | None = None) -> Array:
        """`ranks` is [rows, 1, rank], and picks each row's own part of several adapters that are held as one."""
        kernel = self.kernel[...].astype(x.dtype)
        if self.config.generating:
            y = project_few(self.layout, x, kernel, self.resting, is_turned=self.config.is_unrolled)
        else:
            y = project(self.layout, x, kernel)
        if self.kernel_scale is not None:
            y = (y * self.kernel_scale[...]).astype(x.dtype)
        if self.lora_a is not None and self.lora_b is not None:
            low_rank = self.layout.constrain(x @ self.lora_a[...].astype(x.dtype), "batch", "length", None)
            low_rank = low_rank if ranks is None else jnp.where(ranks, low_rank, 0)
            y += low_rank @ (self.lora_b[...] * self.lora_scale).astype(x.dtype)
        if self.bias is not None:
            y += self.bias[...].astype(x.dtype)
        axes = ("resting_length", None) if self.to_stream else ("length", "features")
        return checkpoint_name(self.layout.constrain(y, "batch", *axes), self.name)
