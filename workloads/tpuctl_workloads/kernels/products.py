"""The product of activations and a weight."""

import jax
import jax.numpy as jnp
from jax import Array

from tpuctl_workloads.layout import Layout


def project(layout: Layout, x: Array, kernel: Array) -> Array:
    return _on_cpu(x, kernel) if layout.is_on_cpus else x @ kernel


@jax.custom_vjp
def _on_cpu(x: Array, kernel: Array) -> Array:
    return x @ kernel


def _gradients(inputs: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    """For the weight's gradient the CPU first transposes the left operand, slowly. So the narrower one goes there."""
    x, kernel = inputs
    rows = tuple(range(x.ndim - 1))
    if x.shape[-1] <= dy.shape[-1]:
        return dy @ kernel.T, jnp.tensordot(x, dy, (rows, rows))
    return dy @ kernel.T, jnp.tensordot(dy, x, (rows, rows)).T


_on_cpu.defvjp(lambda x, kernel: (x @ kernel, (x, kernel)), _gradients)
