"""Generation for one batch of prompts: a prefill, then a token at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from tpuctl.spec.tasks import Decode
from tpuctl.spec.tuning import prompt_bucket
from tpuctl_workloads.decode import cache as kv
from tpuctl_workloads.models.blueprint import Blueprint, Params, shardings_of

# The devices generate this many tokens between two looks from the host.
_TOKENS_A_CALL = 32


class Prompts(NamedTuple):
    tokens: Any  # [rows, bucket], padded on the right
    lengths: Any  # 0 in a padding row
    numbers: Any  # each prompt's place in the recipe, which seeds its draws


class Progress(NamedTuple):
    cache: kv.Cache
    generated: Array  # [rows, max_new_tokens]
    made: Array  # tokens so far, in every row
    finished: Array


class Generator:
    def __init__(self, blueprint: Blueprint, task: Decode, rows: int, stop_ids: Sequence[int], seed: int) -> None:
        self._blueprint, self._task, self._stop_ids, self._seed = blueprint, task, tuple(stop_ids), seed
        self._layout = blueprint.config.layout
        self._rows = self._layout.padded_rows(rows)
        replicated: Any = self._layout.replicated
        outputs = Progress(shardings_of(self._abstract_cache(1)), replicated, replicated, replicated)
        self._prefill = jax.jit(self.prefill, out_shardings=outputs)
        self._extend = jax.jit(self.extend, out_shardings=outputs, donate_argnums=2)

    def generate(
        self, params: Params, prompts: dict[int, list[int]], on_progress: Callable[[], None] = lambda: None
    ) -> dict[int, list[int]]:
        """For each numbered prompt, the new tokens before the first stop token."""
        abstract = self._abstract_prompts(max(map(len, prompts.values())))
        batch = Prompts(*(np.zeros(array.shape, array.dtype) for array in abstract))
        for row, (number, ids) in enumerate(prompts.items()):
            batch.tokens[row, : len(ids)], batch.lengths[row], batch.numbers[row] = ids, len(ids), number
        placed = jax.tree.map(
            lambda a, like: jax.make_array_from_callback(a.shape, like.sharding, a.__getitem__), batch, abstract
        )
        on_progress()
        progress = self._prefill(params, placed)
        while int(progress.made) < self._task.max_new_tokens and not np.asarray(progress.finished).all():
            on_progress()
            progress = self._extend(params, placed, progress)
        rows = np.asarray(progress.generated)[:, : int(progress.made)].tolist()
        return {number: self._before_stop(row) for number, row in zip(prompts, rows, strict=False)}

    def lower(self, prompt_length: int) -> tuple[jax.stages.Lowered, jax.stages.Lowered]:
        """The prefill and the generation step, from shapes alone."""
        params = self._blueprint.abstract(self._blueprint.specs, self._blueprint.config.dtype)
        prompts = self._abstract_prompts(prompt_length)
        prefill = self._prefill.lower(params, prompts)
        return prefill, self._extend.lower(params, prompts, self._prefill.eval_shape(params, prompts))

    def prefill(self, params: Params, prompts: Prompts) -> Progress:
        decoder = self._blueprint.bind(params)
        positions = jnp.broadcast_to(jnp.arange(prompts.tokens.shape[1]), prompts.tokens.shape)
        is_real = positions < prompts.lengths[:, None]
        abstract = self._abstract_cache(prompts.tokens.shape[1])
        cache = kv.Cache(*(jnp.zeros(array.shape, array.dtype) for array in abstract))
        attend = kv.filling(decoder.config, is_real.astype(jnp.int32))
        hidden, cache = decoder.with_cache(prompts.tokens, positions * is_real, attend, cache)
        last = jnp.where((positions == prompts.lengths[:, None] - 1)[..., None], hidden, 0).sum(1)
        generated = jnp.zeros((self._rows, self._task.max_new_tokens), jnp.int32)
        return self._sample(
            decoder.logits(last), prompts, Progress(cache, generated, jnp.int32(0), prompts.lengths == 0)
        )

    def extend(self, params: Params, prompts: Prompts, progress: Progress) -> Progress:
        decoder = self._blueprint.bind(params)
        until = jnp.minimum(progress.made + _TOKENS_A_CALL, self._task.max_new_tokens)

        def one_token(progress: Progress) -> Progress:
            tokens, positions = progress.generated[:, progress.made - 1], prompts.lengths + progress.made - 1
            attend = kv.extending(decoder.config, positions)
            hidden, cache = decoder.with_cache(tokens[:, None], positions[:, None], attend, progress.cache)
            return self._sample(decoder.logits(hidden[:, 0]), prompts, progress._replace(cache=cache))

        return jax.lax.while_loop(
            lambda progress: (progress.made < until) & ~progress.finished.all(), one_token, progress
        )

    def _sample(self, logits: Array, prompts: Prompts, progress: Progress) -> Progress:
        def draw(number: Array, logits: Array) -> Array:
            # By prompt and token, so the text does not depend on the batch or the mesh.
            key = jax.random.fold_in(jax.random.fold_in(jax.random.key(self._seed), number), progress.made)
            return jax.random.categorical(key, logits / self._task.temperature)

        tokens = jax.vmap(draw)(prompts.numbers, logits) if self._task.temperature else logits.argmax(-1)
        finished = progress.finished | jnp.isin(tokens, jnp.array(self._stop_ids))
        return Progress(
            progress.cache, progress.generated.at[:, progress.made].set(tokens), progress.made + 1, finished
        )

    def _before_stop(self, tokens: list[int]) -> list[int]:
        return tokens[: next((index for index, token in enumerate(tokens) if token in self._stop_ids), None)]

    def _abstract_prompts(self, longest: int) -> Prompts:
        shape = (self._rows, self._layout.padded_length(prompt_bucket(longest)))
        per_row = jax.ShapeDtypeStruct(shape[:1], np.int32, sharding=self._layout.sharding(("batch",), shape[:1]))
        tokens = jax.ShapeDtypeStruct(shape, np.int32, sharding=self._layout.sharding(("batch", "length"), shape))
        return Prompts(tokens, per_row, per_row)

    def _abstract_cache(self, bucket: int) -> kv.Cache:
        length = self._layout.padded_length(bucket + self._task.max_new_tokens)
        return kv.abstract_cache(self._blueprint.config, self._rows, length)
