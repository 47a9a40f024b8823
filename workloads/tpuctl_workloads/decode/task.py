"""The decode task."""

import itertools
import logging
import time

from tpuctl.spec.errors import InputError
from tpuctl.spec.tasks import Decode, Prompt
from tpuctl_workloads.decode.generator import Generator
from tpuctl_workloads.models.blueprint import Params
from tpuctl_workloads.runtime.job import Job

log = logging.getLogger(__name__)


class Decoding:
    """Encodes the prompts when it is made, so that a bad one is found before training, not after."""

    def __init__(self, job: Job, task: Decode) -> None:
        self._job, self._task = job, task
        self._prompts = [self._encode(number, prompt) for number, prompt in enumerate(task.prompts)]

    def run(self, params: Params) -> None:
        job, task = self._job, self._task
        job.reporter.phase("decoding")
        started, tokens = time.perf_counter(), 0
        rows = task.rows(job.slice.total_chips)
        generator = Generator(job.blueprint, task, rows, job.encoder.tokenizer.stop_ids, job.recipe.seed)
        for batch in itertools.batched(enumerate(self._prompts), rows):
            for number, ids in generator.generate(params, dict(batch), job.reporter.mark).items():
                text = job.encoder.tokenizer.decode(ids)
                job.reporter.generated(number, prompt=task.prompts[number].as_written(), text=text, token_ids=ids)
                tokens += len(ids)
        seconds = time.perf_counter() - started
        log.info("Decoded %d tokens in %.1f s, compiling included.", tokens, seconds)

    def _encode(self, number: int, prompt: Prompt) -> list[int]:
        key = f"decode.prompts[{number}]"
        try:
            ids = self._job.encoder.prompt(prompt)
        except InputError as error:
            raise InputError(f"{key}: {error.message}", error.fix) from None
        if not ids:
            raise InputError(f"{key} is empty, and this tokenizer adds no BOS.", "Give it some text.")
        limit, new = self._job.model.shape.max_positions, self._task.max_new_tokens
        if len(ids) + new > limit:
            message = f"{key} has {len(ids)} tokens; with {new} new ones that is more than the model's {limit}."
            raise InputError(message, "Shorten it, or lower `decode.max_new_tokens`.")
        return ids
