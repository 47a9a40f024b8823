"""Train and run language models on TPUs from one short YAML recipe.

The names in `__all__` are the Python API. Everything else is internal.
"""

from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "InputError",
    "Load",
    "Recipe",
    "RecipeError",
    "Run",
    "TpuctlError",
    "launch",
    "load_recipe",
    "open_run",
    "plan_recipe",
    "render",
]

if TYPE_CHECKING:
    from tpuctl.api import (
        InputError,
        Load,
        Recipe,
        RecipeError,
        Run,
        TpuctlError,
        launch,
        load_recipe,
        open_run,
        plan_recipe,
        render,
    )


def __getattr__(name: str) -> Any:
    # On demand, so that a command loads only what it uses.
    if name not in __all__:
        raise AttributeError(f"module 'tpuctl' has no attribute {name!r}")
    from tpuctl import api

    return getattr(api, name)
