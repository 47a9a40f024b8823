"""Compiles a recipe's real steps for its slice with the real TPU compiler, and prints the findings as JSON.

    python -m tests.workloads.tpu_compiler RECIPE [key=value …]

It runs as a process of its own, since libtpu can be loaded only once.
"""

import json
import sys
import time
from functools import partial

import jax
from jax.experimental import topologies

from tpuctl.spec.loading import load
from tpuctl_workloads.data.batches import BatchShape
from tpuctl_workloads.decode.generator import Generator
from tpuctl_workloads.decode.task import batch_rows
from tpuctl_workloads.layout import Layout
from tpuctl_workloads.runtime.failures import failure_of
from tpuctl_workloads.runtime.job import blueprint_of
from tpuctl_workloads.train.step import TrainStep, evaluate_batch

PROMPT_TOKENS = 16


def devices_of(slice_):
    options = {"chip_config_name": "megacore"} if slice_.generation.cores_per_chip == 2 else {}
    if slice_.chips == 1:
        options["chips_per_host_bounds"] = (1, 1, 1)
    name = f"{slice_.generation.name}:{slice_.topology}"
    return topologies.get_topology_desc(name, "tpu", num_slices=slice_.count, **options).devices


def lowered_steps(recipe, layout):
    blueprint = blueprint_of(recipe, recipe.model.shape(), layout)
    if recipe.train:
        yield "train", TrainStep(blueprint, recipe.train).lower()
    if recipe.eval:
        batch = BatchShape(layout, *recipe.eval_batch).abstract()
        yield "eval", jax.jit(partial(evaluate_batch, blueprint)).lower(blueprint.abstract(blueprint.specs), batch)
    if recipe.decode:
        generator = Generator(blueprint, recipe.decode, batch_rows(recipe.decode, layout.mesh.size), [1], recipe.seed)
        yield from zip(("prefill", "generate"), generator.lower(PROMPT_TOKENS), strict=True)


def main(source, *changes):
    recipe = load(source, changes)
    slice_ = recipe.slice.resolve()
    if recipe.model.dtype == "float32":
        jax.config.update("jax_default_matmul_precision", "highest")
    devices = devices_of(slice_)
    layout = Layout.of(devices, recipe.parallelism.resolve(slice_), slice_.count)
    steps = {}
    for name, lowered in lowered_steps(recipe, layout):
        started = time.perf_counter()
        try:
            compiled = lowered.compile()
        except jax.errors.JaxRuntimeError as error:
            steps["failure"] = failure_of(error, host=0).model_dump(mode="json")
            break
        memory, text = compiled.memory_analysis(), compiled.as_text()
        steps[name] = {
            "hbm_bytes": memory.argument_size_in_bytes
            + memory.temp_size_in_bytes
            + memory.output_size_in_bytes
            - memory.alias_size_in_bytes,
            "argument_bytes": memory.argument_size_in_bytes,
            "temporary_bytes": memory.temp_size_in_bytes,
            "aliased_bytes": memory.alias_size_in_bytes,
            "splash": "splash_mha" in text,
            "grouped_matmul": "jit(gmm)" in text,
            "all_to_all": " all-to-all(" in text,
            "seconds": round(time.perf_counter() - started, 1),
        }
    print(json.dumps({"device_kind": devices[0].device_kind, "hbm_limit_bytes": slice_.generation.hbm_bytes, **steps}))


if __name__ == "__main__":
    main(*sys.argv[1:])
