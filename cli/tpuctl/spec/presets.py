"""The built-in model shapes. docs/models.md says where each comes from."""

import math
from typing import Any

from tpuctl.spec.shapes import Family, ModelShape, RopeScaling

_GEMMA = {"tie_embeddings": True, "scale_embeddings": True, "norm_offset": True, "activation": "gelu_tanh"}

# What every model of a family has in common.
FAMILY_SWITCHES: dict[Family, dict[str, Any]] = {
    "llama": {},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"post_norms": True, "window_pattern": "LG", "attention_soft_cap": 50, "logit_soft_cap": 30},
    "gemma3": _GEMMA
    | {"post_norms": True, "qk_norm": True, "window_pattern": "LLLLLG", "rope_theta": 1e6, "local_rope_theta": 1e4},
    "qwen3": {"qk_norm": True},
    "gpt3": {
        "tie_embeddings": True,
        "norm": "layer",
        "norm_eps": 1e-5,
        "activation": "gelu_tanh",
        "gated_mlp": False,
        "attention_bias": True,
        "mlp_bias": True,
        "positions": "learned",
    },
    "gpt-oss": {
        "norm_eps": 1e-5,
        "attention_bias": True,
        "mlp_bias": True,
        "attention_sinks": True,
        "window_pattern": "LG",
        "rope_theta": 150_000,
    },
}


def yarn_amplitude(factor: float) -> float:
    return 0.1 * math.log(factor) + 1 if factor > 1 else 1.0


def _shape(family: Family, *sizes: int, **switches: Any) -> ModelShape:
    names = ("layers", "width", "heads", "kv_heads", "head_dim", "mlp_width", "vocab_size", "max_positions")
    return ModelShape(family=family, **dict(zip(names, sizes, strict=True)) | FAMILY_SWITCHES[family] | switches)


_LLAMA2: dict[str, Any] = {"norm_eps": 1e-5}
_LLAMA3 = _LLAMA2 | {"rope_theta": 500_000}
_LLAMA31 = _LLAMA3 | {"rope_scaling": RopeScaling(kind="llama3", factor=8)}
_LLAMA32 = _LLAMA3 | {"rope_scaling": RopeScaling(kind="llama3", factor=32), "tie_embeddings": True}
_LONG_GEMMA3: dict[str, Any] = {"window": 1024, "rope_scaling": RopeScaling(kind="linear", factor=8)}
_QWEN3: dict[str, Any] = {"rope_theta": 1e6}
_GPT_OSS: dict[str, Any] = {
    "window": 128,
    "experts_per_token": 4,
    "rope_scaling": RopeScaling(
        kind="yarn", factor=32, original_positions=4096, fast_turns=32, truncate=False, amplitude=yarn_amplitude(32)
    ),
}

# The sizes: layers, width, heads, key/value heads, head size, MLP width, vocabulary, positions.
PRESETS: dict[str, ModelShape] = {
    "tiny": _shape("llama", 2, 128, 4, 2, 32, 384, 258, 8192, tie_embeddings=True),
    "smollm2-135m": _shape(
        "llama", 30, 576, 9, 3, 64, 1536, 49152, 8192, **_LLAMA2, rope_theta=1e5, tie_embeddings=True
    ),
    "llama2-7b": _shape("llama", 32, 4096, 32, 32, 128, 11008, 32000, 4096, **_LLAMA2),
    "llama2-13b": _shape("llama", 40, 5120, 40, 40, 128, 13824, 32000, 4096, **_LLAMA2),
    "llama2-70b": _shape("llama", 80, 8192, 64, 8, 128, 28672, 32000, 4096, **_LLAMA2),
    "llama3-8b": _shape("llama", 32, 4096, 32, 8, 128, 14336, 128256, 8192, **_LLAMA3),
    "llama3-70b": _shape("llama", 80, 8192, 64, 8, 128, 28672, 128256, 8192, **_LLAMA3),
    "llama3.1-8b": _shape("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072, **_LLAMA31),
    "llama3.1-70b": _shape("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072, **_LLAMA31),
    "llama3.2-1b": _shape("llama", 16, 2048, 32, 8, 64, 8192, 128256, 131072, **_LLAMA32),
    "llama3.2-3b": _shape("llama", 28, 3072, 24, 8, 128, 8192, 128256, 131072, **_LLAMA32),
    "gemma-2b": _shape("gemma", 18, 2048, 8, 1, 256, 16384, 256000, 8192),
    "gemma-7b": _shape("gemma", 28, 3072, 16, 16, 256, 24576, 256000, 8192),
    "gemma2-2b": _shape("gemma2", 26, 2304, 8, 4, 256, 9216, 256000, 8192, window=4096),
    "gemma2-9b": _shape("gemma2", 42, 3584, 16, 8, 256, 14336, 256000, 8192, window=4096),
    "gemma2-27b": _shape("gemma2", 46, 4608, 32, 16, 128, 36864, 256000, 8192, window=4096, query_scalar=144),
    "gemma3-270m": _shape("gemma3", 18, 640, 4, 1, 256, 2048, 262144, 32768, window=512),
    "gemma3-1b": _shape("gemma3", 26, 1152, 4, 1, 256, 6912, 262144, 32768, window=512),
    "gemma3-4b": _shape("gemma3", 34, 2560, 8, 4, 256, 10240, 262144, 131072, **_LONG_GEMMA3),
    "gemma3-12b": _shape("gemma3", 48, 3840, 16, 8, 256, 15360, 262144, 131072, **_LONG_GEMMA3),
    "gemma3-27b": _shape("gemma3", 62, 5376, 32, 16, 128, 21504, 262144, 131072, **_LONG_GEMMA3, query_scalar=168),
    "qwen3-0.6b": _shape("qwen3", 28, 1024, 16, 8, 128, 3072, 151936, 40960, **_QWEN3, tie_embeddings=True),
    "qwen3-1.7b": _shape("qwen3", 28, 2048, 16, 8, 128, 6144, 151936, 40960, **_QWEN3, tie_embeddings=True),
    "qwen3-4b": _shape("qwen3", 36, 2560, 32, 8, 128, 9728, 151936, 40960, **_QWEN3, tie_embeddings=True),
    "qwen3-8b": _shape("qwen3", 36, 4096, 32, 8, 128, 12288, 151936, 40960, **_QWEN3),
    "qwen3-14b": _shape("qwen3", 40, 5120, 40, 8, 128, 17408, 151936, 40960, **_QWEN3),
    "qwen3-32b": _shape("qwen3", 64, 5120, 64, 8, 128, 25600, 151936, 40960, **_QWEN3),
    "gpt2": _shape("gpt3", 12, 768, 12, 12, 64, 3072, 50257, 1024),
    "gpt3-6b": _shape("gpt3", 48, 3072, 12, 12, 256, 12288, 32768, 16384),
    "gpt-oss-20b": _shape("gpt-oss", 24, 2880, 64, 8, 64, 2880, 201088, 131072, **_GPT_OSS, experts=32),
    "gpt-oss-120b": _shape("gpt-oss", 36, 2880, 64, 8, 64, 2880, 201088, 131072, **_GPT_OSS, experts=128),
}
