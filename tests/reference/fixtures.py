"""Transformers on PyTorch's CPU build as the reference, and real weights from the hub."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.cluster import tools
from tests.reference.families import FAMILIES, NEW_TOKENS, PROMPTS, TOKENS

# PyPI's PyTorch is a CUDA build of several GB.
_CONDA_PACKAGES = ["python=3.13", "pytorch-cpu=2.14.1"]
_PIP_PACKAGES = ["transformers==5.27.1", "peft==0.22.0"]
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    loss: float
    greedy: list

    @property
    def weights(self):
        return str(self.folder / "model")


def reference_python():
    python = tools.conda_env("reference", _CONDA_PACKAGES) / "bin/python"
    subprocess.run(
        [sys.executable, "-m", "uv", "pip", "install", "-q", "--compile-bytecode", "--python", python, *_PIP_PACKAGES],
        check=True,
    )
    return python


@pytest.fixture(scope="session")
def transformers(tmp_path_factory):
    """A function from jobs of with_transformers.py to their answers."""
    python = reference_python()

    def ask(*jobs):
        folder = tmp_path_factory.mktemp("transformers")
        (folder / "jobs.json").write_text(json.dumps(jobs, default=str))
        script = Path(__file__).with_name("with_transformers.py")
        result = subprocess.run(
            [python, "-P", script, "jobs.json", "answers.json"], cwd=folder, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return json.loads((folder / "answers.json").read_text())

    return ask


@pytest.fixture(scope="session")
def saved_models(transformers, tmp_path_factory):
    root = tmp_path_factory.mktemp("families")
    inputs = {"tokens": TOKENS.tolist(), "prompts": PROMPTS, "new_tokens": NEW_TOKENS}
    jobs = [
        {"do": "random_model", "model_type": model_type, "config": config, "folder": root / name, **inputs}
        for name, (model_type, config) in FAMILIES.items()
    ]
    return {name: SavedModel(root / name, **answer) for name, answer in zip(FAMILIES, transformers(*jobs), strict=True)}


@pytest.fixture(scope="session")
def smollm2():
    """The folder of a real model, from the hub."""
    from huggingface_hub import hf_hub_download

    names = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
    return [Path(hf_hub_download(SMOLLM2, name)).parent for name in names][-1]
