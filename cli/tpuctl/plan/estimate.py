"""A recipe's tasks on one mesh: their memory, whether it fits, and their time."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from tpuctl.plan import memory, timing
from tpuctl.plan.memory import Parts
from tpuctl.plan.shards import Shards
from tpuctl.plan.timing import Timing
from tpuctl.spec.recipe import Recipe
from tpuctl.spec.shapes import ModelShape
from tpuctl.spec.slices import Slice

# How far the compiler's temporaries may lie from the estimate, either way. The rest of the memory is exact.
DOUBT = 0.3
# Unless `eval.steps` says how much there is. It is a count of rows, so that batch sizes compare fairly.
ASSUMED_EVAL_ROWS = 1024
_EXACT = ("weights", "optimizer", "kv_cache")


def shards_of(recipe: Recipe, shape: ModelShape, slice_: Slice, axes: Mapping[str, int]) -> Shards:
    assert recipe.model
    lora = recipe.train.lora if recipe.train else None
    return Shards(shape, slice_, axes, 4 if recipe.model.dtype == "float32" else 2, lora)


@dataclass(frozen=True)
class Estimate:
    recipe: Recipe
    shards: Shards
    remat: str

    @classmethod
    def of(cls, recipe: Recipe, shape: ModelShape) -> "Estimate":
        """Of a recipe that leaves nothing to `auto`."""
        slice_ = recipe.slice.resolve()
        shards = shards_of(recipe, shape, slice_, recipe.parallelism.resolve(slice_))
        return cls(recipe, shards, recipe.train.remat if recipe.train else "none")

    @cached_property
    def memory(self) -> dict[str, Parts]:
        recipe, shards, tasks = self.recipe, self.shards, {}
        if recipe.train:
            tasks["train"] = memory.train_memory(shards, recipe.train, self.remat)
        if recipe.eval:
            while_training = bool(recipe.eval.every)
            tasks["eval"] = memory.eval_memory(shards, *recipe.eval_batch, recipe.train, while_training=while_training)
        if recipe.decode:
            tasks["decode"] = memory.decode_memory(shards, *self._decoding, recipe.decode.max_new_tokens)
        return tasks

    @cached_property
    def timings(self) -> dict[str, Timing]:
        """Of a training step, a batch of evaluation, and a token of decoding. None without a TPU."""
        recipe, shards, tasks = self.recipe, self.shards, dict[str, Timing]()
        if not shards.slice.generation:
            return tasks
        if recipe.train:
            tasks["train"] = timing.train_timing(shards, recipe.train, self.remat)
        if recipe.eval:
            tasks["eval"] = timing.forward_timing(shards, *recipe.eval_batch)
        if recipe.decode:
            rows, prompt = self._decoding
            tasks["decode"] = timing.token_timing(shards, rows, prompt + recipe.decode.max_new_tokens)
        return tasks

    @property
    def _decoding(self) -> tuple[int, int]:
        decode = self.recipe.decode
        assert decode
        return decode.rows(self.shards.slice.total_chips), decode.prompt_tokens(self.shards.shape.max_positions)

    def tokens_a_step(self, task: str) -> int:
        if task == "train" and (train := self.recipe.train):
            return train.batch_size * train.sequence_length
        return math.prod(self.recipe.eval_batch) if task == "eval" else self._decoding[0]

    @property
    def mfu(self) -> float:
        train, slice_ = self.recipe.train, self.shards.slice
        assert train and slice_.generation
        flops = self.shards.shape.training_flops_per_token(train.sequence_length, frozen=bool(train.lora))
        peak = slice_.generation.peak_flops * slice_.total_chips
        return flops * self.tokens_a_step("train") / self.timings["train"].seconds / peak

    @cached_property
    def task_seconds(self) -> dict[str, float]:
        """Of each task as a whole."""
        recipe, seconds = self.recipe, {name: each.seconds for name, each in self.timings.items()}
        if seconds and recipe.train:
            seconds["train"] *= recipe.train.steps
        if seconds and recipe.eval:
            times = recipe.train.steps // recipe.eval.every if recipe.train and recipe.eval.every else 1
            rows = (recipe.eval.steps or 0) * recipe.eval_batch[0] or ASSUMED_EVAL_ROWS
            seconds["eval"] *= rows / recipe.eval_batch[0] * max(times, 1)
        if seconds and recipe.decode:
            rows, prompt = self._decoding
            batch = (
                timing.forward_timing(self.shards, rows, prompt).seconds
                + seconds["decode"] * recipe.decode.max_new_tokens
            )
            seconds["decode"] = batch * -(-len(recipe.decode.prompts) // rows)
        return seconds

    @property
    def seconds(self) -> float:
        return sum(self.task_seconds.values())

    @property
    def hbm_bytes(self) -> int:
        return max(sum(parts.values()) for parts in self.memory.values())

    def _bytes_with(self, task: str, doubt: float) -> float:
        return sum(size * (1 if part in _EXACT else 1 + doubt) for part, size in self.memory[task].items())

    @property
    def limit(self) -> int | None:
        generation = self.shards.slice.generation
        return generation.usable_hbm_bytes if generation else None

    def task_fits(self, task: str) -> bool:
        """With room for the estimate's error."""
        return not self.limit or self._bytes_with(task, DOUBT) <= self.limit

    @property
    def fits(self) -> bool:
        return all(map(self.task_fits, self.memory))

    @property
    def cannot_fit(self) -> bool:
        return bool(self.limit and max(self._bytes_with(task, -DOUBT) for task in self.memory) > self.limit)
