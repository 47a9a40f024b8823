"""Writes recipe-reference.md from the recipe's own models: `make docs`."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from tpuctl.spec.errors import Key, dotted
from tpuctl.spec.fields import Section
from tpuctl.spec.schema import section_at

PAGE = Path(__file__).with_name("recipe-reference.md")
HEAD = """# Recipe reference

Every key. `make docs` writes this page from the models that `tpuctl schema` also comes from.
[Recipes](recipes.md) explains how they combine.
"""


def choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{choice}`" for choice in get_args(annotation)]
    inner = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    return [choice for argument in inner for choice in choices(argument)]


def row(name: str, field: FieldInfo) -> str:
    default = field.default
    is_plain = not isinstance(default, Section) and default not in (None, [], {})
    shown = "required" if field.is_required() else f"`{json.dumps(default).replace('"', '')}`" if is_plain else ""
    options = f" One of {', '.join(choices(field.annotation))}." if choices(field.annotation) else ""
    return f"| `{name}` | {shown} | {field.description}{options} |"


def tables(key: Key, seen: dict[type[Section], str]) -> Iterator[str]:
    if not (section := section_at(key)):
        return
    title = f"`{dotted(key).replace('[0]', '[]')}`" if key else "Top level"
    yield f"\n## {title}\n"
    if section in seen:
        yield f"As {seen[section]}."
        return
    seen[section] = title
    if section.short_key not in (None, "auto", "enabled"):
        yield f"A lone value stands for `{section.short_key}`.\n"
    yield "| key | default | meaning |\n|---|---|---|"
    yield from (row(name, field) for name, field in section.model_fields.items())
    for name in section.model_fields:
        yield from tables((*key, name), seen)
        yield from tables((*key, name, 0), seen)


def reference() -> str:
    return HEAD + "\n".join(tables((), {})) + "\n"


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
