"""One layer of the decoder."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from tpuctl_workloads.kernels.experts import ExpertWeights, mix_all_experts, mix_experts
from tpuctl_workloads.models.config import DecoderConfig
from tpuctl_workloads.models.parts import Norm, Projection, matrix, weight
from tpuctl_workloads.models.rope import Rotation

# Takes queries, keys, values and sinks; gives the attended values, and the cache if there is one.
type Attend[C] = Callable[[Array, Array, Array, Array | None], tuple[Array, C]]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


class Attention(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.shape = shape = config.shape
        projection = partial(Projection, config, bias=shape.attention_bias)
        self.query = projection("query", shape.heads * shape.head_dim)
        self.key = projection("key", shape.kv_heads * shape.head_dim)
        self.value = projection("value", shape.kv_heads * shape.head_dim)
        self.out = projection("out", shape.heads * shape.head_dim, to_stream=True)
        self.query_norm = Norm(config, shape.head_dim, shape.layers) if shape.qk_norm else None
        self.key_norm = Norm(config, shape.head_dim, shape.layers) if shape.qk_norm else None
        self.sinks = weight((shape.heads,), (None,), "zeros", shape.layers) if shape.attention_sinks else None

    def __call__[C](
        self, x: Array, rotation: Rotation | None, attend: Attend[C], ranks: Array | None
    ) -> tuple[Array, C]:
        by_head = (*x.shape[:2], -1, self.shape.head_dim)
        q, k, v = (project(x, ranks).reshape(by_head) for project in (self.query, self.key, self.value))
        q, k = q.astype(jnp.float32), k.astype(jnp.float32)
        if self.query_norm and self.key_norm:
            q, k = self.query_norm(q), self.key_norm(k)
        if rotation:
            q, k = rotation.apply(q), rotation.apply(k)
        q *= (self.shape.query_scalar or self.shape.head_dim) ** -0.5
        sinks = None if self.sinks is None else self.sinks[...]
        attended, cache = attend(q.astype(x.dtype), k.astype(x.dtype), v, sinks)
        return self.out(attended.reshape(*x.shape[:2], -1), ranks), cache


class Mlp(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.shape = shape = config.shape
        projection = partial(Projection, config, features=shape.mlp_width, bias=shape.mlp_bias)
        self.gate = projection("gate") if shape.gated_mlp else None
        self.up = projection("up")
        self.down = projection("down", to_stream=True)

    def __call__(self, x: Array, ranks: Array | None) -> Array:
        activation, up = _ACTIVATIONS[self.shape.activation], self.up(x, ranks)
        return self.down(activation(self.gate(x, ranks)) * up if self.gate else activation(up), ranks)


class Experts(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.shape, self.layout, self.generating = shape, _, _ = config.shape, config.layout, config.generating
        stacked = partial(weight, layers=shape.layers)
        experts, width, features = shape.experts, shape.width, shape.mlp_width
        self.router = stacked((width, experts), ("embed", None), "matrix")
        self.router_bias = stacked((experts,), (None,), "zeros")
        self.gate, self.gate_scale = matrix(config, (experts, width, features), ("experts", "embed", "features"))
        self.gate_bias = stacked((experts, features), ("experts", "features"), "zeros")
        self.up, self.up_scale = matrix(config, (experts, width, features), ("experts", "embed", "features"))
        self.up_bias = stacked((experts, features), ("experts", "features"), "zeros")
        self.down, self.down_scale = matrix(config, (experts, features, width), ("experts", "features", "embed"))
        self.down_bias = stacked((experts, width), (None, None), "zeros")

    def __call__(self, x: Array, _: Array | None) -> Array:
        scores = jnp.matmul(x, self.router[...].astype(x.dtype), preferred_element_type=jnp.float32)
        scores = self.layout.constrain(scores + self.router_bias[...], "batch", "length", None)
        best, chosen = jax.lax.top_k(scores, self.shape.experts_per_token)
        shares = jax.nn.softmax(best)
        weights = ExpertWeights(*(self._weight(name, x.dtype) for name in ExpertWeights._fields))
        share_by_expert = (jax.nn.one_hot(chosen, self.shape.experts) * shares[..., None]).sum(-2)
        if self.generating:
            mixed = mix_all_experts(self.layout, self.shape.expert_clamp, x, share_by_expert, weights)
        else:
            mixed = mix_experts(self.layout, self.shape.expert_clamp, x, chosen, shares, weights)
        return mixed + share_by_expert.astype(x.dtype) @ self.down_bias[...].astype(x.dtype)

    def _weight(self, name: str, dtype: jnp.dtype) -> Array:
        value, scale = getattr(self, name)[...], getattr(self, f"{name}_scale", None)
        return (value if scale is None else value * scale[...][:, None]).astype(dtype)


class Block(nnx.Module):
    def __init__(self, config: DecoderConfig) -> None:
        self.layout = config.layout
        shape = config.shape
        norm = partial(Norm, config, shape.width, shape.layers)
        self.attention_norm = norm()
        self.attention = Attention(config)
        self.post_attention_norm = norm() if shape.post_norms else None
        self.mlp_norm = norm()
        self.mlp = Experts(config) if shape.experts else Mlp(config)
        self.post_mlp_norm = norm() if shape.post_norms else None

    def __call__[C](
        self, x: Array, rotation: Rotation | None, attend: Attend[C], ranks: Array | None
    ) -> tuple[Array, C]:
        with jax.named_scope("attention"):
            attended, cache = self.attention(self._enter(x, self.attention_norm), rotation, attend, ranks)
            x = self._add(x, attended, self.post_attention_norm)
        with jax.named_scope("mlp"):
            return self._add(x, self.mlp(self._enter(x, self.mlp_norm), ranks), self.post_mlp_norm), cache

    def _enter(self, x: Array, norm: Norm) -> Array:
        return self.layout.constrain(norm(x), "batch", "length", None)

    def _add(self, x: Array, update: Array, norm: Norm | None) -> Array:
        return self.layout.constrain(x + (norm(update) if norm else update), "batch", "resting_length", None)
