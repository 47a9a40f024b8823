"""YAML text to plain data, keeping where each key was written and refusing what blows up."""

from dataclasses import dataclass, field
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, ScalarNode, SequenceNode, YAMLError
from ruamel.yaml.composer import MaxDepthExceededError

from tpuctl.spec.errors import Key, Problem, RecipeError

MAX_BYTES = 1_000_000
MAX_VALUES = 50_000
MAX_DEPTH = 32

_TAG = "tag:yaml.org,2002:"
_TYPED_SCALARS = {_TAG + name for name in ("null", "bool", "int", "float")}
_TEXT_SCALARS = {_TAG + name for name in ("str", "timestamp", "value", "merge")}


@dataclass(frozen=True)
class Origin:
    file: str
    line: int | None
    directory: str  # that relative paths start from


@dataclass
class Entry:
    """A value with its place. The children of a list or mapping are entries too."""

    value: Any
    origin: Origin
    spelling: str | None = None  # of a number or switch as it was typed: `010` is not `10`
    replaces: bool = False  # a short form stands for the whole section, so it does not merge with a base

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: child.plain() for name, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def child(self, part: str | int) -> "Entry | None":
        if isinstance(self.value, dict):
            return self.value.get(part)
        if isinstance(self.value, list) and isinstance(part, int) and part < len(self.value):
            return self.value[part]
        return None

    def find(self, key: Key) -> "Entry | None":
        if not key:
            return self
        child = self.child(key[0])
        return child.find(key[1:]) if child else None

    def closest(self, key: Key) -> "Entry":
        """The entry at `key`, or its nearest ancestor that was written."""
        child = self.child(key[0]) if key else None
        return child.closest(key[1:]) if child else self

    def problem(self, key: Key, message: str, fix: str) -> Problem:
        return Problem(key, message, fix, self.origin.file, self.origin.line)


@dataclass
class Reader:
    """Reads the documents of one recipe, which share one budget of values and text."""

    problems: list[Problem] = field(default_factory=list)
    _values_left: int = MAX_VALUES
    _text_left: int = MAX_BYTES

    def read(self, source: bytes | str, file: str, directory: str, *, numbered: bool = True) -> Entry:
        self._yaml = YAML(typ="safe", pure=True)
        self._yaml.max_depth = MAX_DEPTH
        self._file, self._directory, self._numbered = file, directory, numbered
        try:
            node = self._yaml.compose(source)
        except MaxDepthExceededError as error:
            raise self._too_large(self._origin(error.problem_mark)) from None
        except YAMLError as error:
            raise self._not_yaml(error) from None
        return self._entry(node, (), self._origin(node.start_mark)) if node else Entry(None, self._origin(None))

    def _entry(self, node: Node, key: Key, origin: Origin) -> Entry:
        self._spend(node, len(key), origin)
        if isinstance(node, MappingNode):
            return Entry(self._mapping(node, key, len(key)), origin)
        if isinstance(node, SequenceNode):
            items = [self._entry(item, (*key, i), self._origin(item.start_mark)) for i, item in enumerate(node.value)]
            return Entry(items, origin)
        if node.tag in _TYPED_SCALARS:
            try:
                return Entry(self._yaml.constructor.construct_object(node), origin, node.value)
            except (ValueError, LookupError):
                pass  # Too many digits, or a tag that does not suit: it stays text, and the schema judges it.
        elif node.tag not in _TEXT_SCALARS:
            fix = "Remove the tag, or put the value in quotes."
            self.problems.append(Problem(key, f"the tag `{node.tag}` is not supported.", fix, origin.file, origin.line))
        return Entry(_whole_characters(node.value), origin)

    def _mapping(self, node: MappingNode, key: Key, depth: int) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        inherited: dict[str, Entry] = {}
        for name_node, value_node in node.value:
            origin = self._origin(name_node.start_mark)
            self._spend(name_node, depth, origin)
            if not isinstance(name_node, ScalarNode):
                fix = "Put text that starts with { or [ in quotes."
                raise RecipeError(Problem(key, "a key must be a word.", fix, origin.file, origin.line))
            if name_node.tag == _TAG + "merge":
                for source in value_node.value if isinstance(value_node, SequenceNode) else [value_node]:
                    self._spend(source, depth, origin)
                    if not isinstance(source, MappingNode):
                        fix = "Point it at an anchored mapping."
                        raise RecipeError(Problem(key, "`<<` takes mappings.", fix, origin.file, origin.line))
                    inherited = self._mapping(source, key, depth + 1) | inherited
                continue
            name = _whole_characters(name_node.value)
            entry = self._entry(value_node, (*key, name), origin)
            if name in entries:
                self.problems.append(duplicate((*key, name), entries[name], entry))
            entries[name] = entry
        return inherited | entries

    def _spend(self, node: Node, depth: int, origin: Origin) -> None:
        self._values_left -= 1
        self._text_left -= len(node.value) if isinstance(node, ScalarNode) else 0
        if self._values_left < 0 or self._text_left < 0 or depth > MAX_DEPTH:
            raise self._too_large(origin)

    def _origin(self, mark: Any) -> Origin:
        return Origin(self._file, mark.line + 1 if mark and self._numbered else None, self._directory)

    def _too_large(self, origin: Origin) -> RecipeError:
        message = (
            "the recipe is too large once its aliases and `extends` are expanded "
            f"(the limits are 1 MB, {MAX_VALUES:,} values and {MAX_DEPTH} levels)."
        )
        fix = "Remove aliases that repeat or contain each other, and keep data in files of its own."
        return RecipeError(Problem((), message, fix, origin.file, origin.line))

    def _not_yaml(self, error: YAMLError) -> RecipeError:
        if not hasattr(error, "problem_mark"):
            message = f"this is not readable text: {str(error).splitlines()[0]}."
            return RecipeError(Problem((), message, "Save the file as UTF-8.", self._file))
        origin = self._origin(error.problem_mark)
        problem, context = getattr(error, "problem", ""), getattr(error, "context", None)
        fix = "Check the brackets and indentation here and just above; put text with `: `, `#` or `*` in quotes."
        if "'\\t'" in problem:
            fix = "Indent with spaces, not tabs."
        message = f"this is not valid YAML: {', '.join(filter(None, [context, problem]))}."
        return RecipeError(Problem((), message, fix, origin.file, origin.line))


def _whole_characters(text: str) -> str:
    """JSON is YAML too, and writes a character beyond U+FFFF as two escapes."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def duplicate(key: Key, first: Entry, second: Entry) -> Problem:
    also = f", also on line {first.origin.line}" if first.origin.line else ""
    return second.problem(key, f"this key is given twice{also}.", "Keep one of them.")
