"""All that decides what the decoder computes, and where."""

from dataclasses import dataclass, field

import jax.numpy as jnp

from tpuctl.spec.shapes import ModelShape
from tpuctl.spec.tasks import Lora
from tpuctl_workloads.layout import Layout


@dataclass(frozen=True)
class DecoderConfig:
    shape: ModelShape
    layout: Layout
    dtype: jnp.dtype
    lora: Lora | None = field(default=None, hash=False)
    remat: str = "full"  # a key of `KEPT`, or `none`
