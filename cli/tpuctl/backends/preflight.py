"""What can be learnt from a recipe's files before any chip is asked for."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from tpuctl.spec.checks import find_problems
from tpuctl.spec.errors import InputError, Key, Problem, TpuctlError, dotted, overlap
from tpuctl.spec.locations import BYTES, RUN, is_local
from tpuctl.spec.recipe import Model, Recipe
from tpuctl.spec.tasks import Corpus
from tpuctl.store.data_files import find_data_files
from tpuctl.store.documents import first_documents
from tpuctl.store.model_files import HubUnavailable, ModelFiles
from tpuctl.store.model_source import ModelSource, resolve_model
from tpuctl.store.output import Output
from tpuctl.store.places import StoreError, place

log = logging.getLogger(__name__)

_FILES_SAMPLED, _ROWS_SAMPLED = 16, 1000


def with_checkpoint_found(model: Model, output: Output) -> Model:
    """`run:NAME[@STEP]` replaced by the checkpoint's own location."""
    if model.weights and model.weights.startswith(RUN):
        return model.model_copy(update={"weights": output.checkpoint(model.weights).folder.url})
    return model


def check_files(
    recipe: Recipe, broken: list[Key], output: Output | None = None, *, runs_elsewhere: bool = False
) -> list[Problem]:
    """Without an `output`, only this machine's files are looked at."""
    preflight = _Preflight(recipe, broken, output, runs_elsewhere)
    if recipe.model and not recipe.command and not any(key[:1] == ("model",) for key in broken):
        preflight.check_model(recipe.model)
    for key, corpus in recipe.corpora.items():
        preflight.attempt(key, corpus.path, partial(_check_corpus, corpus))
    return preflight.problems


@dataclass
class _Preflight:
    recipe: Recipe
    broken: list[Key]
    output: Output | None
    runs_elsewhere: bool
    problems: list[Problem] = field(default_factory=list)

    def check_model(self, model: Model) -> None:
        def look_at_weights() -> ModelSource:
            return resolve_model(with_checkpoint_found(model, self.output) if self.output else model)

        tokenizer = model.tokenizer
        if source := self.attempt(("model", "weights"), model.weights, look_at_weights):
            self.problems += find_problems(self.recipe, self.broken, source.shape)
            tokenizer = source.tokenizer
        if self.recipe.reads_text and tokenizer and tokenizer != BYTES:
            self.attempt(("model", "tokenizer"), tokenizer, ModelFiles(tokenizer).tokenizer_file)
        if template := model.chat_template:
            self.attempt(("model", "chat_template"), template, partial(_check_file, template))

    def attempt[T](self, key: Key, location: str | None, check: Callable[[], T]) -> T | None:
        is_broken = any(overlap(key, other) for other in self.broken if other)
        if is_broken or not location or not (self.output or is_local(location)):
            return None
        try:
            return check()
        except TpuctlError as error:
            if self._may_work_in_a_pod(error):
                log.warning("%s could not be checked from here. %s", dotted(key), error.message)
            else:
                self.problems.append(Problem(key, error.message, error.fix))
        return None

    def _may_work_in_a_pod(self, error: TpuctlError) -> bool:
        """Pods have their own credentials and network, so what is closed to this machine may be open to them."""
        if isinstance(error, HubUnavailable) and error.exit_status == InputError.exit_status:
            return self.runs_elsewhere and "HF_TOKEN" in self.recipe.secrets
        return self.runs_elsewhere and isinstance(error, HubUnavailable | StoreError)


def _check_file(location: str) -> None:
    if not place(location).exists():
        raise InputError(f"There is no file {location}.", "Check the path.")


def _check_corpus(corpus: Corpus) -> None:
    files = find_data_files(corpus)
    sample = files[:: -(-len(files) // _FILES_SAMPLED)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda file: first_documents(file, corpus, _ROWS_SAMPLED), sample))
