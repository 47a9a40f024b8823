"""What a command has to say, apart from how: as text, as Markdown, or on the report's page."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import click

from tpuctl.commands.printing import print_table, visible

_LONGEST_VALUE = 120


class Verbatim(str):
    """A user's text, which Markdown must not read."""


@dataclass(frozen=True)
class Section:
    title: str
    lines: Sequence[str] = ()
    headings: Sequence[str] = ()
    rows: Sequence[Sequence[object]] = ()
    block: Sequence[str] = ()


def verbatim(value: object) -> Verbatim | None:
    """On one line, and cut short."""
    if value is None:
        return None
    text = value if isinstance(value, str) and value.isprintable() and value else json.dumps(value, ensure_ascii=False)
    return Verbatim(visible(text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"))


def print_sections(sections: Iterable[Section], *, as_markdown: bool = False) -> None:
    for number, section in enumerate(sections):
        click.echo("\n" * bool(number), nl=False)
        if as_markdown:
            click.echo("\n\n".join(_markdown(section)))
            continue
        if section.title:
            click.secho(section.title, bold=True, underline=True)
        for line in (*section.lines, *section.block):
            click.echo(visible(line))
        if section.rows:
            print_table(section.headings, section.rows)


def _markdown(section: Section) -> Iterable[str]:
    if section.title:
        yield f"### {_escaped(section.title)}"
    yield from (_escaped(line.strip()) for line in section.lines)
    if section.rows:
        rows = [section.headings, ["---"] * len(section.headings), *section.rows]
        yield "\n".join(f"| {' | '.join(map(_cell, row))} |" for row in rows)
    if section.block:
        text = visible("\n".join(section.block))
        yield f"{_fence(text, 3)}diff\n{text}\n{_fence(text, 3)}"


def _cell(value: object) -> str:
    if isinstance(value, Verbatim):
        return f"{_fence(value, 1)} {value.replace('|', '\\|')} {_fence(value, 1)}"
    return "-" if value is None else _escaped(str(value))


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$@#]", r"\\\g<0>", " ".join(visible(text).split()))


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
