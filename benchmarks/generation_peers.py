"""`python generation_peers.py PEER MODEL LOADS.json`, in the peer's environment: the seconds that each load takes.

A load is a batch size and its requests. A static batch runs until its longest answer is done.
"""

import itertools
import json
import sys
import time
from pathlib import Path

import numpy as np


def transformers(name):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def generate(batch):
        longest, new = max(len(prompt) for prompt, _ in batch), max(new for _, new in batch)
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt, _ in batch])
        options = {"do_sample": False, "min_new_tokens": new, "max_new_tokens": new, "pad_token_id": 0}
        assert model.generate(ids, attention_mask=ids != 0, **options).shape[1] == longest + new

    return generate


def keras_hub(name):
    from keras_hub.models import GPT2CausalLM

    model = GPT2CausalLM.from_preset(f"hf://{name}", preprocessor=None, dtype="float32")
    model.compile(sampler="greedy")

    def generate(batch):
        ids = np.zeros((len(batch), max(len(prompt) + new for prompt, new in batch)), np.int32)
        for row, (prompt, _) in zip(ids, batch, strict=True):
            row[: len(prompt)] = prompt
        model.generate({"token_ids": ids, "padding_mask": ids != 0}, stop_token_ids=None)

    return generate


def main(peer, name, file):
    generate, seconds = {"transformers": transformers, "keras_hub": keras_hub}[peer](name), []
    for size, requests in json.loads(Path(file).read_text()):
        batches = list(itertools.batched(requests, size))
        # KerasHub compiles for each shape, which is left out of its time.
        for batch in batches if peer == "keras_hub" else [requests[:1]]:
            generate([([1] * (max(len(prompt) + new for prompt, new in batch) - 2), 2)] * len(batch))
        started = time.perf_counter()
        for batch in batches:
            generate(batch)
        seconds.append(time.perf_counter() - started)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
