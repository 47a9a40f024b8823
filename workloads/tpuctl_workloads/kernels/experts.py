"""Experts by grouped matrix products. No expert has a capacity, so no token is dropped."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from tpuctl_workloads.layout import Layout

_SWISH_SHARPNESS = 1.702


class ExpertWeights(NamedTuple):
    gate: Array
    gate_bias: Array
    up: Array
    up_bias: Array
    down: Array


def mix_experts(layout: Layout, clamp: float, x: Array, chosen: Array, shares: Array, weights: ExpertWeights) -> Array:
    """For each token, the sum of its `chosen` experts' outputs, each times its share."""
    tokens = layout.spec(("batch", "length"), x.shape[:2])
    experts, features = layout.spec(("experts", "features"), weights.gate_bias.shape)

    def on_shard(x: Array, chosen: Array, shares: Array, weights: ExpertWeights) -> Array:
        if experts:
            x, chosen, shares = jax.lax.all_gather((x, chosen, shares), experts, tiled=True)
            chosen -= jax.lax.axis_index(experts) * len(weights.gate)
        mixed = _mix_local(clamp, x.reshape(-1, x.shape[-1]), chosen.ravel(), shares, weights).reshape(x.shape)
        if experts:
            mixed = jax.lax.psum_scatter(mixed, experts, tiled=True)
        return jax.lax.psum(mixed, features) if features else mixed

    widening, bias = P(experts, None, features), P(experts, features)
    weight_specs = ExpertWeights(widening, bias, widening, bias, P(experts, features))  # type: ignore[arg-type]
    return layout.per_shard(on_shard, (tokens, tokens, tokens, weight_specs), tokens)(x, chosen, shares, weights)


def _mix_local(clamp: float, x: Array, chosen: Array, shares: Array, weights: ExpertWeights) -> Array:
    held, per_token = len(weights.gate), shares.shape[-1]
    # Choices of another shard's experts sort last, outside every group.
    chosen = jnp.where((chosen >= 0) & (chosen < held), chosen, held)
    order = jnp.argsort(chosen)
    membership = jax.nn.one_hot(chosen[order], held, dtype=jnp.int32)
    group_sizes, in_a_group = membership.sum(0), membership.any(1, keepdims=True)

    def grouped(inputs: Array, kernel: Array) -> Array:
        # Rows outside the groups are undefined, in the gradient too.
        return jnp.where(in_a_group, jax.lax.ragged_dot(jnp.where(in_a_group, inputs, 0), kernel, group_sizes), 0)

    inputs = x[order // per_token]
    gate = grouped(inputs, weights.gate) + membership.astype(x.dtype) @ weights.gate_bias
    up = grouped(inputs, weights.up) + membership.astype(x.dtype) @ weights.up_bias
    gate = jnp.minimum(gate, clamp)
    outputs = grouped(gate * jax.nn.sigmoid(_SWISH_SHARPNESS * gate) * (jnp.clip(up, -clamp, clamp) + 1), weights.down)
    by_token = outputs.at[jnp.argsort(order)].get(unique_indices=True).reshape(len(x), per_token, -1)
    return (by_token * shares.reshape(len(x), per_token, 1)).sum(1).astype(x.dtype)
