"""Hugging Face's config.json to a model shape, and back."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from tpuctl.spec.errors import InputError, dotted, listed
from tpuctl.spec.presets import FAMILY_SWITCHES, PRESETS, yarn_amplitude
from tpuctl.spec.shapes import Family, ModelShape, RopeScaling

type Config = dict[str, Any]

_KEYS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "mlp_width": "intermediate_size",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "attention_bias": "attention_bias",
}
_GEMMA_KEYS = _KEYS | {
    "activation": "hidden_activation",
    "window": "sliding_window",
    "query_scalar": "query_pre_attn_scalar",
    "logit_soft_cap": "final_logit_softcapping",
}
_GPT2_KEYS = {
    "layers": "n_layer",
    "width": "n_embd",
    "heads": "n_head",
    "mlp_width": "n_inner",
    "vocab_size": "vocab_size",
    "max_positions": "n_positions",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "layer_norm_epsilon",
    "activation": "activation_function",
}
_GPT_OSS_KEYS = _KEYS | {
    "window": "sliding_window",
    "experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_clamp": "swiglu_limit",
}


@dataclass(frozen=True)
class Dialect:
    """How Transformers spells one family."""

    model_type: str
    architecture: str
    keys: dict[str, str]
    # Transformers' defaults, for the keys that a config leaves out: a preset, and where they differ from it.
    default_preset: str
    defaults: Config = field(default_factory=dict)


_FROM_OTHER_SIZES = {"kv_heads": None, "head_dim": None}
DIALECTS: dict[Family, Dialect] = {
    "llama": Dialect(
        "llama",
        "LlamaForCausalLM",
        _KEYS | {"activation": "hidden_act", "mlp_bias": "mlp_bias"},
        "llama2-7b",
        _FROM_OTHER_SIZES | {"norm_eps": 1e-6, "max_positions": 2048},
    ),
    "gemma": Dialect("gemma", "GemmaForCausalLM", _KEYS | {"activation": "hidden_act"}, "gemma-7b"),
    "gemma2": Dialect(
        "gemma2",
        "Gemma2ForCausalLM",
        _GEMMA_KEYS | {"attention_soft_cap": "attn_logit_softcapping"},
        "gemma2-2b",
        {"query_scalar": 256},
    ),
    "gemma3": Dialect(
        "gemma3_text",
        "Gemma3ForCausalLM",
        _GEMMA_KEYS,
        "gemma2-2b",
        {"query_scalar": 256, "vocab_size": 262208, "max_positions": 131072, "logit_soft_cap": 0},
    ),
    "qwen3": Dialect(
        "qwen3",
        "Qwen3ForCausalLM",
        _KEYS | {"activation": "hidden_act"},
        "qwen3-8b",
        {"layers": 32, "kv_heads": 32, "mlp_width": 22016, "max_positions": 32768},
    ),
    "gpt3": Dialect("gpt2", "GPT2LMHeadModel", _GPT2_KEYS, "gpt2", {"mlp_width": None}),
    "gpt-oss": Dialect("gpt_oss", "GptOssForCausalLM", _GPT_OSS_KEYS, "gpt-oss-120b"),
}

_ACTIVATIONS = {"silu": "silu", "gelu": "gelu", "gelu_tanh": "gelu_pytorch_tanh"}
_ACTIVATION_SPELLINGS = {theirs: ours for ours, theirs in _ACTIVATIONS.items()} | {
    "swish": "silu",
    "gelu_new": "gelu_tanh",
}
_LAYER_TYPES = {"L": "sliding_attention", "G": "full_attention"}
# Options that change the model's numbers, with the only value that the decoder computes.
_FIXED_OPTIONS: Config = {
    "use_bidirectional_attention": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "rope_interleaved": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "swiglu_alpha": 1.702,
    "mscale": None,
    "mscale_all_dim": None,
}


def shape_from_config(config: Config) -> ModelShape:
    try:
        return _read(config)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{dotted(first['loc'])}: {first['msg']}"
    except (KeyError, TypeError, AttributeError, ArithmeticError, ValueError) as error:
        cause = repr(error)
    raise InputError(f"config.json is damaged ({cause}).", "Save the model again with Transformers' `save_pretrained`.")


def config_from_shape(shape: ModelShape) -> Config:
    dialect = DIALECTS[shape.family]
    values = shape.model_dump() | {
        "activation": _ACTIVATIONS[shape.activation],
        "query_scalar": int(shape.query_scalar or shape.head_dim),
        **{name: getattr(shape, name) or None for name in ("window", "attention_soft_cap", "logit_soft_cap")},
    }
    config: Config = {"architectures": [dialect.architecture], "model_type": dialect.model_type}
    config |= {key: values[name] for name, key in dialect.keys.items()}
    if "window" in dialect.keys:
        config["layer_types"] = [_LAYER_TYPES["L" if window else "G"] for window in shape.layer_windows]
    if shape.positions == "rotary":
        # The older spelling, which Transformers 4 and 5 and the inference servers all read.
        config |= {"rope_theta": shape.rope_theta, "rope_scaling": _write_rope_scaling(shape.rope_scaling)}
    if shape.local_rope_theta:
        config["rope_local_base_freq"] = shape.local_rope_theta
    ours, theirs = _meaning(shape), _meaning(shape_from_config(config))
    if lost := [name for name in ours if ours[name] != theirs[name]]:
        message = f"Transformers' {dialect.architecture} cannot express this model's {listed(lost, 'and')}."
        raise InputError(message, "Only models without those `overrides` can be exported.")
    return config


def _meaning(shape: ModelShape) -> Config:
    """The shape, without differences that are only spelling."""
    spelled_out = {"window_pattern": shape.layer_windows, "window": max(shape.layer_windows)}
    return shape.model_dump() | spelled_out | {"query_scalar": shape.query_scalar or shape.head_dim}


def _read(config: Config) -> ModelShape:
    _check_quantization(config.get("quantization_config"))
    if config.get("model_type") == "gemma3":
        config = config["text_config"] | {"model_type": "gemma3_text"}
    family = _family(config)
    dialect = DIALECTS[family]
    _check_fixed_options(config)
    defaults = PRESETS[dialect.default_preset].model_dump() | dialect.defaults
    given = {name: config.get(key, defaults[name]) for name, key in dialect.keys.items()}
    values: Config = FAMILY_SWITCHES[family] | {name: value or 0 for name, value in given.items()}
    values["kv_heads"] = values.get("kv_heads") or values["heads"]
    values["head_dim"] = values.get("head_dim") or values["width"] // values["heads"]
    values["mlp_width"] = values["mlp_width"] or 4 * values["width"]
    if "activation" in values:
        values["activation"] = _activation(values["activation"], family)
    if "window" in dialect.keys:
        values["window_pattern"] = _window_pattern(config, values["window_pattern"])
    if values.get("positions") != "learned":
        values |= _read_rope(config, values, PRESETS[dialect.default_preset].rope_scaling)
    return ModelShape(family=family, **values)


def _family(config: Config) -> Family:
    for family, dialect in DIALECTS.items():
        if config.get("model_type") == dialect.model_type:
            return family
    supported = listed((dialect.model_type for dialect in DIALECTS.values()), "and")
    fix = f"The supported model types are {supported}. Run any other with your own `image:` and `command:`."
    raise InputError(f"the architecture `{config.get('model_type')}` is not supported.", fix)


def _unsupported(option: str, value: Any, fix: str = "") -> InputError:
    fix = fix or "Use a model without it, or run this one with your own `image:` and `command:`."
    return InputError(f"`{option}: {value}` in config.json is not supported.", fix)


def _check_fixed_options(config: Config) -> None:
    for option, supported in _FIXED_OPTIONS.items():
        if config.get(option) not in (None, supported):
            raise _unsupported(option, config[option])
    if config.get("model_type") == "gemma3_text" and config.get("attn_logit_softcapping"):
        raise _unsupported(
            "attn_logit_softcapping", config["attn_logit_softcapping"], "Gemma 3 has none: set it to null."
        )


def _check_quantization(quantization: Config | None) -> None:
    if quantization and quantization.get("quant_method") != "mxfp4":
        fix = "Use the unquantised model, or load it in Transformers and call `dequantize()` and `save_pretrained()`."
        raise _unsupported("quant_method", quantization.get("quant_method"), fix)


def _activation(name: str, family: Family) -> str:
    if family == "gemma" and name == "gelu":
        return "gelu_tanh"  # The first Gemma configs name the wrong GELU; Transformers corrects them too.
    if name not in _ACTIVATION_SPELLINGS and name not in _ACTIVATIONS:
        raise _unsupported("activation", name)
    return _ACTIVATION_SPELLINGS.get(name, name)


def _window_pattern(config: Config, default: str) -> str:
    if types := config.get("layer_types"):
        letters = {name: letter for letter, name in _LAYER_TYPES.items()}
        if unknown := set(types) - set(letters):
            raise _unsupported("layer_types", listed(sorted(unknown), "and"))
        return "".join(letters[name] for name in types)
    period = config.get("sliding_window_pattern")
    return "L" * (period - 1) + "G" if period else default


def _read_rope(config: Config, values: Config, default_scaling: RopeScaling) -> Config:
    """Transformers 5 writes `rope_parameters`, by layer type for Gemma 3; 4 wrote separate keys."""
    parameters: Config = config.get("rope_parameters") or {}
    rope = parameters.get("full_attention", parameters) | (config.get("rope_scaling") or {})
    _check_fixed_options(rope)
    read = {
        "rope_theta": rope.get("rope_theta") or config.get("rope_theta") or values.get("rope_theta", 10_000),
        "rope_scaling": _read_rope_scaling(rope, values["max_positions"]) if rope else default_scaling,
    }
    if "local_rope_theta" in values:
        local = parameters.get("sliding_attention", {})
        if local.get("rope_type", "default") != "default":
            raise _unsupported("rope_type", f"{local['rope_type']} (on window layers)")
        theta = local.get("rope_theta") or config.get("rope_local_base_freq")
        read["local_rope_theta"] = theta or values["local_rope_theta"]
    return read


def _read_rope_scaling(rope: Config, max_positions: int) -> RopeScaling:
    kind = rope.get("rope_type") or rope.get("type") or "default"
    original = rope.get("original_max_position_embeddings", max_positions)
    match kind:
        case "default":
            return RopeScaling()
        case "linear":
            return RopeScaling(kind=kind, factor=rope["factor"])
        case "llama3":
            turns = {"slow_turns": rope["low_freq_factor"], "fast_turns": rope["high_freq_factor"]}
            return RopeScaling(kind=kind, factor=rope["factor"], original_positions=original, **turns)
        case "yarn":
            factor = rope.get("factor") or max_positions / original
            return RopeScaling(
                kind=kind,
                factor=factor,
                original_positions=original,
                slow_turns=rope.get("beta_slow") or 1,
                fast_turns=rope.get("beta_fast") or 32,
                truncate=rope.get("truncate", True),
                amplitude=rope.get("attention_factor") or yarn_amplitude(factor),
            )
    raise _unsupported("rope_type", kind, "The supported types are default, linear, llama3 and yarn.")


def _write_rope_scaling(scaling: RopeScaling) -> Config | None:
    if scaling.kind == "none":
        return None
    written: Config = {"rope_type": scaling.kind, "factor": scaling.factor}
    if scaling.kind != "linear":
        written["original_max_position_embeddings"] = scaling.original_positions
    if scaling.kind == "llama3":
        written |= {"low_freq_factor": scaling.slow_turns, "high_freq_factor": scaling.fast_turns}
    if scaling.kind == "yarn":
        written |= {"beta_slow": scaling.slow_turns, "beta_fast": scaling.fast_turns, "truncate": scaling.truncate}
        written["attention_factor"] = scaling.amplitude
    return written
