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
from tpuctl.store.documents import ChatDocument, first_documents
from tpuctl.store.model_files import HubUnavailable, ModelFiles, read_template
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
    holds_chats = [
        preflight.attempt(key, corpus.path, partial(_holds_chats, corpus)) for key, corpus in recipe.corpora.items()
    ]
    has_chats = any(holds_chats) or any(prompt.messages for prompt in (recipe.decode.prompts if recipe.decode else []))
    if recipe.model and not recipe.command and not any(key[:1] == ("model",) for key in broken):
        preflight.check_model(recipe.model, has_chats)
    return preflight.problems


@dataclass
class _Preflight:
    recipe: Recipe
    broken: list[Key]
    output: Output | None
    runs_elsewhere: bool
    problems: list[Problem] = field(default_factory=list)

    def check_model(self, model: Model, has_chats: bool) -> None:
        def look_at_weights() -> ModelSource:
            return resolve_model(with_checkpoint_found(model, self.output) if self.output else model)

        # Unknown, where only weights that cannot be looked at would tell.
        tokenizer, template = model.tokenizer or (None if model.weights else BYTES), model.chat_template
        source = self.attempt(("model", "weights"), model.weights, look_at_weights)
        if source:
            self.problems += find_problems(self.recipe, self.broken, source.shape)
            tokenizer, template = source.tokenizer, source.chat_template
        needs_own_template = has_chats and not template and bool(source or not model.weights)
        if tokenizer == BYTES and needs_own_template:
            self.problems.append(Problem(("model", "chat_template"), *_no_template(BYTES)))
        elif tokenizer and tokenizer != BYTES and self.recipe.reads_text:
            self.attempt(("model", "tokenizer"), tokenizer, partial(_check_tokenizer, tokenizer, needs_own_template))
        if template:
            self.attempt(("model", "chat_template"), template, partial(read_template, place(template)))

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


def _no_template(tokenizer: str) -> tuple[str, str]:
    return f"chats need a template, and the tokenizer {tokenizer} has none.", "Set `model.chat_template`."


def _check_tokenizer(location: str, needs_template: bool) -> None:
    files = ModelFiles(location)
    files.tokenizer_file()
    if needs_template and not files.chat_template():
        raise InputError(*_no_template(location))


def _holds_chats(corpus: Corpus) -> bool:
    """Reads the first rows of some of the files, and raises if one of them is bad."""
    files = find_data_files(corpus)
    sample = files[:: -(-len(files) // _FILES_SAMPLED)]
    with ThreadPoolExecutor(8) as pool:
        samples = list(pool.map(lambda file: first_documents(file, corpus, _ROWS_SAMPLED), sample))
    return any(isinstance(document, ChatDocument) for documents in samples for document in documents)
