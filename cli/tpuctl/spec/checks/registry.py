"""The checks, in the order in which they are written."""

from collections.abc import Callable, Iterator
from types import ModuleType

from tpuctl.spec.errors import Key, Problem
from tpuctl.spec.recipe import Recipe
from tpuctl.spec.shapes import ModelShape

type Check = Callable[[Recipe, ModelShape | None], Iterator[Problem]]

_CHECKS: list[tuple[Check, list[Key]]] = []


def needs(*keys: str) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        _CHECKS.append((check, [tuple(key.split(".")) for key in keys]))
        return check

    return register


def checks_in(*modules: ModuleType) -> list[tuple[Check, list[Key]]]:
    return [entry for module in modules for entry in _CHECKS if entry[0].__module__ == module.__name__]
