"""The workload's parts, put together in the test's own process."""

from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from tpuctl.store.model_files import ModelFiles
from tpuctl_workloads.data.batches import BatchShape
from tpuctl_workloads.data.lanes import Batch
from tpuctl_workloads.layout import Layout
from tpuctl_workloads.models.blueprint import FLOAT32, Blueprint
from tpuctl_workloads.models.config import DecoderConfig
from tpuctl_workloads.train.step import loss_and_gradients
from tpuctl_workloads.weights.hf_import import load_hf_params

# These programs run for milliseconds, and optimising their machine code would take most of the tests' time.
jax.config.update("jax_disable_most_optimizations", True)


def layout_of(slices=1, tpu_kernels=False, **axes):
    devices = jax.devices()[: slices * int(np.prod([1, *axes.values()]))]
    return replace(Layout.of(devices, axes, slices), interpret_tpu_kernels=tpu_kernels)


def blueprint_for(shape, layout=None, dtype="float32", **config):
    return Blueprint(DecoderConfig(shape, layout or layout_of(), jnp.dtype(dtype), **config))


def load_model(location, layout=None, **config):
    blueprint = blueprint_for(ModelFiles(str(location)).shape(), layout, **config)
    return blueprint, load_hf_params(blueprint, str(location), FLOAT32)


def random_params(blueprint, seed=0):
    """Every weight random, norms and biases too, and the same on any mesh."""
    generator = np.random.default_rng(seed)
    values = {
        name: generator.normal(spec.kind == "ones", 0.15, spec.shape).astype(np.float32)
        for name, spec in blueprint.specs.items()
    }
    return {name: jax.device_put(value, blueprint.specs[name].sharding) for name, value in values.items()}


def logits_of(blueprint, params, tokens):
    @jax.jit
    def forward(params, tokens):
        decoder = blueprint.bind(params)
        positions = jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape)
        return decoder.logits(decoder(tokens, positions, jnp.ones_like(tokens)))

    return np.asarray(forward(params, tokens))[..., : blueprint.config.shape.vocab_size]


def whole_rows(tokens):
    """Rows that hold one document each."""
    inputs = tokens[:, :-1]
    return Batch(inputs, tokens[:, 1:], np.indices(inputs.shape)[1], np.ones_like(inputs), np.ones(inputs.shape))


def on_mesh(layout, rows, accumulate=1):
    shape = BatchShape(layout, *rows.tokens.shape, accumulate)

    def placed(array, like):
        array = array.reshape(accumulate, -1, array.shape[-1])
        padded = np.pad(array, [(0, want - have) for want, have in zip(like.shape, array.shape, strict=True)])
        return jax.device_put(padded.astype(like.dtype), like.sharding)

    return Batch(*map(placed, rows, shape.abstract()))


def gradients_of(blueprint, params, rows, accumulate=1):
    trainable, frozen = ({name: params[name] for name in names} for names in (blueprint.trainable, blueprint.frozen))
    batch = on_mesh(blueprint.config.layout, rows, accumulate)
    return jax.device_get(jax.jit(partial(loss_and_gradients, blueprint))(trainable, frozen, batch))


def assert_close(actual, expected, tolerance):
    """Each array, against the largest value in the whole tree: some gradients are zero but for rounding."""
    assert actual.keys() == expected.keys()
    scale = max(np.abs(value).max() for value in expected.values())
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance * scale, err_msg=name)
