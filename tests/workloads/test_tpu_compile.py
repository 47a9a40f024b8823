"""The real steps, compiled for real slices by the real TPU compiler. Nothing here runs on a TPU."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import REPOSITORY
from tpuctl.spec.loading import load, shipped_recipes
from tpuctl.spec.slices import resolve_slice
from tpuctl_workloads.runtime.startup import check_devices

pytestmark = pytest.mark.slow

GIB = 2**30
TPU_RECIPES = [name for name in shipped_recipes() if load(name).slice.resolve().generation]
FEW_LAYERS = [
    "model.weights=null",
    "model.overrides={layers: 2, window_pattern: LG}",
    "train.batch_size=4",
    "profile=null",
]


def compiled(recipe, *changes):
    command = [sys.executable, "-m", "tests.workloads.tpu_compiler", recipe, *changes]
    env = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    result = subprocess.run(command, cwd=REPOSITORY, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    print(recipe, *changes, result.stdout)
    return json.loads(result.stdout)


def assert_fits(report):
    assert "failure" not in report
    assert report["train"]["splash"]
    assert max(step["hbm_bytes"] for step in report.values() if isinstance(step, dict)) < report["hbm_limit_bytes"]


def test_the_gemma3_recipe_trains_and_decodes_within_a_v5e_chip():
    report = compiled("gemma3-v5e8")
    assert report["hbm_limit_bytes"] == 16 * GIB
    assert_fits(report)
    assert report["prefill"]["splash"]
    # The weights and Adam's two moments, split over 8 chips, are updated in place; so is the cache.
    assert report["train"]["aliased_bytes"] == pytest.approx(12 * 1e9 / 8, rel=0.01)
    assert (
        report["generate"]["aliased_bytes"]
        > report["generate"]["argument_bytes"] - report["prefill"]["argument_bytes"] - 1e5
    )


@pytest.mark.parametrize(
    ("model", "slice_", "axes"),
    [
        ("llama3.2-1b", "v5p-8", "{tensor: 2}"),
        ("gemma-2b", "v4-8", "{tensor: 4}"),
        ("gemma2-2b", "v5e-4", "{sequence: 2}"),
        ("qwen3-0.6b", "{type: v5e-8, count: 2}", "{sequence: 2}"),
        ("gpt2", "v6e-1", "{}"),
        ("gpt-oss-20b", "v5p-8", "{expert: 2}"),
    ],
)
def test_each_family_compiles_with_few_layers(model, slice_, axes):
    report = compiled(
        "gemma3-v5e8",
        f"model={model}",
        f"slice={slice_}",
        f"parallelism={axes}",
        "train.sequence_length=512",
        *FEW_LAYERS,
    )
    assert_fits(report)
    assert report["train"]["grouped_matmul"] == ("oss" in model)
    assert report["train"]["all_to_all"] or "sequence" not in axes
    shape = resolve_slice(load("gemma3-v5e8", [f"slice={slice_}"]).slice.type)
    check_devices(shape, report["device_kind"], shape.chips, shape.chips_per_host)


def test_the_compilers_own_out_of_memory_error_is_fatal():
    report = compiled(
        "gemma3-v5e8",
        "model=llama2-7b",
        "slice=v5e-1",
        "train.sequence_length=128",
        "train.batch_size=1",
        "decode=null",
    )
    assert report["failure"]["exit_code"] == 66
    assert "accumulate" in report["failure"]["fix"]


@pytest.mark.tpu_compile
@pytest.mark.parametrize("recipe", TPU_RECIPES)
def test_every_shipped_recipe_fits_its_slice_at_full_size(recipe):
    assert_fits(compiled(recipe))
