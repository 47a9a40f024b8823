"""What a recipe's `model` comes to once its weights have been looked at. Launcher and workload both ask here."""

from dataclasses import dataclass

from tpuctl.spec.errors import InputError
from tpuctl.spec.locations import BYTES
from tpuctl.spec.presets import PRESETS
from tpuctl.spec.recipe import Model
from tpuctl.spec.shapes import ModelShape
from tpuctl.store.model_files import CONFIG, PEFT_CONFIG, PEFT_WEIGHTS, ModelFiles, checkpoint_at

# Where a preset and the weights' config must agree. For the rest, the config is right.
_IDENTITY = ("family", "width", "heads", "kv_heads", "head_dim", "mlp_width", "layers")
# Stored weights fix these; fewer layers are fine.
_FIXED_BY_WEIGHTS = ("width", "heads", "kv_heads", "head_dim", "mlp_width", "vocab_size", "experts", "tie_embeddings")


@dataclass(frozen=True)
class ModelSource:
    shape: ModelShape
    weights: str | None
    tokenizer: str
    chat_template: str | None


def resolve_model(model: Model) -> ModelSource:
    stored, tokenizer, template = None, model.weights or BYTES, None
    if checkpoint := checkpoint_at(model.weights):
        meta = checkpoint.meta()
        stored, tokenizer, template = meta.shape, meta.tokenizer, meta.chat_template
    elif model.weights:
        files = ModelFiles(model.weights)
        files.weight_files()
        stored = files.shape()
    shape = model.shape(stored)
    if not shape:
        raise InputError(f"{model.weights} has no {CONFIG}.", "Add one, or name a preset in `model.name`.")
    if stored:
        _check_agreement(model, shape, stored)
    return ModelSource(shape, model.weights, model.tokenizer or tokenizer, model.chat_template or template)


def check_adapter(location: str, shape: ModelShape | None) -> None:
    """As far as can be told without reading its arrays."""
    if checkpoint := checkpoint_at(location):
        meta = checkpoint.meta()
        if not meta.lora:
            raise InputError(f"{location} is a whole model, not an adapter.", "Use it as `model.weights`.")
        for name in _IDENTITY if shape else ():
            if (theirs := getattr(meta.shape, name)) != (ours := getattr(shape, name)):
                message = f"{location} is for a model with {name} {theirs}, and this one has {ours}."
                raise InputError(message, f"Use the weights that it was trained on: {meta.base_weights or 'random'}.")
        return
    files = ModelFiles(location)
    if files.json(PEFT_CONFIG).get("peft_type") != "LORA" or not files.has(PEFT_WEIGHTS):
        fix = f"Give run:NAME of a run with `train.lora`, or a LoRA in PEFT's format: {PEFT_CONFIG} and {PEFT_WEIGHTS}."
        raise InputError(f"There is no LoRA adapter at {location}.", fix)


def _check_agreement(model: Model, shape: ModelShape, stored: ModelShape) -> None:
    if preset := PRESETS.get(model.name or ""):
        for name in _IDENTITY:
            if getattr(preset, name) != getattr(shape, name) and getattr(model.overrides, name, None) is None:
                message = (
                    f"{model.weights} has {name} {getattr(stored, name)}, and {model.name} {getattr(preset, name)}."
                )
                raise InputError(message, "Remove `model.name`, or point at that model's weights.")
    changed = [name for name in _FIXED_BY_WEIGHTS if getattr(shape, name) != getattr(stored, name)]
    if shape.layers > stored.layers:
        changed.append("layers")
    if changed:
        name = changed[0]
        message = f"{model.weights} has {name} {getattr(stored, name)}, not the {getattr(shape, name)} of `overrides`."
        raise InputError(message, "Remove that override, or the weights.")
