"""What to change: to make a recipe fit, to survive a preemption, or to spend less."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from tpuctl.plan.estimate import Estimate
from tpuctl.plan.search import best_estimate
from tpuctl.spec.loading import changed
from tpuctl.spec.recipe import Recipe
from tpuctl.spec.shapes import ModelShape
from tpuctl.spec.sharding import BATCH, size_of
from tpuctl.spec.slices import common_slices, divisors

SPOT_NOTICE_SECONDS = 15
# Assumed: what a host writes to a bucket and copies from its chips in a second, and the time between preemptions.
_WRITE_BANDWIDTH, _COPY_BANDWIDTH = 0.5e9, 8e9
_SECONDS_BETWEEN_PREEMPTIONS = 4 * 3600
_SAVE_OVERHEAD_SECONDS = 3


@dataclass(frozen=True)
class Change:
    what: str
    settings: tuple[str, ...]
    estimate: Estimate


def changes_that_fit(recipe: Recipe, shape: ModelShape) -> list[Change]:
    """The smallest change of each kind that is enough. Those that leave the result as it is come first."""
    freedom = ("train.remat=full",) if recipe.train and recipe.train.remat not in ("auto", "full") else ()
    any_mesh = () if recipe.parallelism.auto else ("parallelism=auto",)
    smaller = list(_smaller_batches(recipe, best_estimate(recipe, shape)))
    together = [(*freedom, *any_mesh, *batch) for batch in [(), *smaller]]
    lora = ("train.lora.rank=16",) if recipe.train and not recipe.train.lora else None
    slice_ = recipe.slice.resolve()
    larger = [s for s in common_slices() if s.generation == slice_.generation and s.chips > slice_.chips]
    exact: dict[str, list[tuple[str, ...]]] = {
        "recompute more": [
            (f"train.remat={remat}",) for remat in ("elementwise", "mlp", "projections", "full") if freedom
        ],
        "split the batch": smaller,
        "another mesh": [any_mesh] if any_mesh else [],
    }
    found = [change for what, options in exact.items() if (change := _first_that_fits(recipe, shape, what, options))]
    others: dict[str, list[tuple[str, ...]]] = {
        "several at once": [] if found else together,
        "train an adapter": [(*lora, *more) for more in [(), *smaller, *together]] if lora else [],
        "a larger slice": [
            (_slice_setting(s.name, slice_.count), *any_mesh, *more) for s in larger for more in [(), *smaller[-1:]]
        ],
    }
    return found + [
        change for what, options in others.items() if (change := _first_that_fits(recipe, shape, what, options))
    ]


def _slice_setting(name: str, count: int) -> str:
    return (
        f"slice={name}"
        if count == 1
        else f"slice={{type: {name}, count: {count}, topology: null, chips_per_host: null}}"
    )


def _smaller_batches(recipe: Recipe, estimate: Estimate) -> Iterator[tuple[str, ...]]:
    """Ever smaller, for the tasks that do not fit. A micro-batch below one row a chip would only be padded."""
    assert estimate.limit
    least = size_of(estimate.shards.mesh, BATCH)
    tight = {task for task in estimate.memory if not estimate.task_fits(task)}
    options: list[list[str]] = []
    if (train := recipe.train) and "train" in tight:
        counts = [n for n in divisors(train.batch_size) if n > train.accumulate and train.batch_size // n * 2 > least]
        options.append([f"train.accumulate={count}" for count in counts])
    sizes = {
        "eval": recipe.eval and recipe.eval.batch_size,
        "decode": recipe.decode and recipe.decode.rows(estimate.shards.slice.total_chips),
    }
    for task, rows in sizes.items():
        if task in tight and (rows := rows or (task == "eval" and "train" not in tight and recipe.eval_batch[0])):
            options.append(
                [f"{task}.batch_size={rows >> n}" for n in range(1, rows.bit_length()) if rows >> n >= least]
            )
    for index in range(max(map(len, options), default=0)):
        yield tuple(each[min(index, len(each) - 1)] for each in options if each)


def _first_that_fits(recipe: Recipe, shape: ModelShape, what: str, options: list[tuple[str, ...]]) -> Change | None:
    for settings in filter(None, options):
        # Through the same code as `--set`, so that what is printed is what was tried.
        estimate = best_estimate(changed(recipe.as_data(), "plan", settings), shape)
        if estimate.fits:
            return Change(what, settings, estimate)
    return None


def ranked_slices(recipe: Recipe, shape: ModelShape) -> list[Change]:
    """Each slice on which the recipe fits, with its best settings, up to the size at which more chips stop helping."""
    ranked: list[Change] = []
    for _, slices in itertools.groupby(common_slices(), lambda slice_: slice_.generation):
        fastest = math.inf
        for slice_ in slices:
            settings = (f"slice={slice_.name}", "parallelism=auto", *["train.remat=auto"] * bool(recipe.train))
            moved = changed(recipe.as_data(), "plan", settings)
            best = Change(slice_.name, settings, best_estimate(moved, shape))
            if not best.estimate.fits:
                options = [(*settings, *batch) for batch in _smaller_batches(moved, best.estimate)]
                if not options or not _first_that_fits(recipe, shape, "", options[-1:]):
                    continue
                best = _first_that_fits(recipe, shape, slice_.name, options) or best
            if best.estimate.seconds > fastest * 0.75:
                break
            fastest = best.estimate.seconds
            ranked.append(best)
    return ranked


def save_warnings(estimate: Estimate) -> list[str]:
    """Where a last save would outlast its notice."""
    recipe, slice_ = estimate.recipe, estimate.shards.slice
    if not (recipe.train and slice_.generation):
        return []
    is_spot = recipe.cluster.capacity == "spot"
    if not recipe.train.checkpoint.enabled:
        return ["It runs on spot capacity with no checkpoints, so a preemption loses everything."] * is_spot
    parts, shards = estimate.memory["train"], estimate.shards
    trained = 4 * shards.adapter or parts["weights"]
    # Copies along the data axis share the writing.
    of_host = (trained + parts["optimizer"]) * slice_.chips_per_host / shards.mesh["data"]
    step = estimate.timings["train"].seconds
    save = _SAVE_OVERHEAD_SECONDS + of_host / _WRITE_BANDWIDTH
    notice = min(SPOT_NOTICE_SECONDS, recipe.cluster.grace_period) if is_spot else recipe.cluster.grace_period
    if step + save <= notice:
        return []
    needs = f"Finishing a step and saving {of_host / 1e9:.1f} GB a host takes about {step + save:.0f} s"
    if not is_spot:
        fix = f"--set cluster.grace_period={math.ceil(2 * (step + save))}"
        return [f"{needs}, and `stop` or an eviction allows {notice} s: {fix}"]
    # Young's interval balances the pauses for saving against the work that a preemption loses.
    pause = 1 + of_host / _COPY_BANDWIDTH
    every = max(round(max(math.sqrt(2 * pause * _SECONDS_BETWEEN_PREEMPTIONS), 2 * save) / step), 1)
    loses = f"It will lose up to {min(recipe.train.checkpoint.every, recipe.train.steps)} steps"
    fix = f"the best interval is about --set train.checkpoint.every={every}"
    return [f"{needs}, and a spot preemption gives {notice} s. {loses}; {fix}"]
