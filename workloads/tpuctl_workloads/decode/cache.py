"""The key/value cache, and the two ways in which a layer attends through it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P

from tpuctl.spec.sharding import BATCH, HEADS
from tpuctl_workloads.kernels import attention
from tpuctl_workloads.models.config import DecoderConfig
from tpuctl_workloads.models.decoder import AttendInLayer

_AXES = (None, "batch", "cached_heads", None, None)


class Cache(NamedTuple):
    """Each is [layers, rows, heads, positions, head_dim]."""

    keys: Array
    values: Array


def abstract_cache(config: DecoderConfig, rows: int, length: int) -> Cache:
    heads = attention.sharded_kv_heads(config.layout, config.shape)
    shape = (config.shape.layers, rows, heads, length, config.shape.head_dim)
    array = jax.ShapeDtypeStruct(shape, config.dtype, sharding=config.layout.sharding(_AXES, shape))
    return Cache(array, array)  # type: ignore[arg-type]


def filling(config: DecoderConfig, segments: Array) -> AttendInLayer[Cache]:
    """Attends over whole prompts, and keeps their keys and values."""
    layout, shape = config.layout, config.shape

    def attend(
        cache: Cache, layer: Array, window: Array, q: Array, k: Array, v: Array, sinks: Array | None
    ) -> tuple[Array, Cache]:
        def store(old: Array, new: Array) -> Array:
            new = layout.constrain(attention.repeat_kv(layout, shape, new).swapaxes(1, 2)[None], *_AXES)
            return layout.constrain(jax.lax.dynamic_update_slice(old, new, (layer, 0, 0, 0, 0)), *_AXES)

        attended = attention.attend(layout, shape, q, k, v, segments, window, sinks)
        return attended, Cache(store(cache.keys, k), store(cache.values, v))

    return attend


def extending(config: DecoderConfig, positions: Array) -> AttendInLayer[Cache]:
    """Adds one token to each row, at that row's position, and attends from it."""
    layout, shape = config.layout, config.shape

    def on_shard(
        cache: Cache, positions: Array, layer: Array, window: Array, q: Array, k: Array, v: Array, sinks: Array | None
    ) -> tuple[Array, Cache]:
        slots = (layer, jnp.arange(len(q))[:, None], jnp.arange(k.shape[2]), positions[:, None])
        cache = Cache(
            *(old.at[slots].set(new[:, 0], unique_indices=True) for old, new in zip(cache, (k, v), strict=True))
        )
        mask = attention.is_visible(positions[:, None, None], jnp.arange(cache.keys.shape[3]), window)
        return attention.masked_attention(shape, q, cache.keys[layer], cache.values[layer], mask, sinks), cache

    def attend(
        cache: Cache, layer: Array, window: Array, q: Array, k: Array, v: Array, sinks: Array | None
    ) -> tuple[Array, Cache]:
        cached, token = P(None, BATCH, HEADS), P(BATCH, None, HEADS)
        sharded = layout.per_shard(
            on_shard, (cached, P(BATCH), P(), P(), token, token, token, P(HEADS)), (token, cached)
        )
        k, v = (attention.repeat_kv(layout, shape, array) for array in (k, v))
        return sharded(cache, positions, layer, window, q, k, v, sinks)

    return attend
