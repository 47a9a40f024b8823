"""results, checkpoints, collect, export"""

import json
import shutil
import sys
from typing import Any

import click

from tpuctl.bench.figures import Bench
from tpuctl.commands.options import json_option, run_argument
from tpuctl.commands.printing import duration, number, print_json, print_table, size, visible
from tpuctl.commands.serving import print_bench
from tpuctl.insight.curves import thinned
from tpuctl.insight.run import Run
from tpuctl.store.collect import PARTS

_ROWS_SHOWN, _TEXTS_SHOWN, _LONGEST_PROMPT_SHOWN = 10, 20, 400
_WIDEST_CURVE, _CURVE_HEIGHT = 90, 14


@click.command()
@run_argument
@click.option("--jsonl", "as_lines", is_flag=True, help="Print the generated rows alone, one on each line.")
@json_option
def results(run: Run, as_lines: bool, as_json: bool) -> None:
    """Show a run's metrics and generated text."""
    if as_lines:
        for row in run.generated():
            click.echo(json.dumps(row))
    elif as_json:
        print_json(run.results())
    else:
        print_results(run)
        if (status := run.status()).state in ("failed", "lost"):
            click.echo(visible(f"Warning: its state is {status.state}. {status.reason or ''}"), err=True)


def print_results(run: Run) -> None:
    results = run.results(most_generated=_TEXTS_SHOWN + 1)
    if not any(results.values()):
        click.echo("The run has no results.", err=True)
    if rows := _spread(results["train"]):
        _print_loss_curve(results["train"])
        formats = {
            "loss": ".4f",
            "gradient_norm": ".3f",
            "learning_rate": ".2e",
            "tokens_per_second": ",.0f",
            "mfu": ".1%",
        }
        print_table(
            ["step", "loss", "gradient norm", "learning rate", "tokens/s", "MFU", "memory"],
            (
                [r["step"], *(number(r[key], pattern) for key, pattern in formats.items()), size(r["memory_bytes"])]
                for r in rows
            ),
        )
        click.echo(
            f"{len(rows)} of {len(results['train'])} steps; --json has all.\n" if rows != results["train"] else ""
        )
    if rows := _spread(results["eval"]):
        print_table(
            ["step", "eval loss", "perplexity", "tokens"],
            ([r["step"], number(r["loss"], ".4f"), number(r["perplexity"], ",.2f"), f"{r['tokens']:,}"] for r in rows),
        )
        click.echo()
    for row in results["decode"][:_TEXTS_SHOWN]:
        prompt = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][-1]["content"]
        answer = f"refused: {row['error']}" if "error" in row else json.dumps(row["text"], ensure_ascii=False)
        click.echo(visible(f"{json.dumps(_shortened(prompt), ensure_ascii=False)} → {answer}"))
    if len(results["decode"]) > _TEXTS_SHOWN:
        click.echo(f"These are the first {_TEXTS_SHOWN}; `tpuctl results --jsonl` has all.")
    for row in results["decoding"]:
        first = f", first token after {duration(row['first_token_seconds'])}" if row["first_token_seconds"] else ""
        speed = f"{row['tokens_per_second']:,.0f} tokens/s{first}, peak memory {size(row['memory_bytes'])}"
        click.echo(f"\n{row['tokens']:,} tokens for {row['prompts']:,} prompts in {duration(row['seconds'])}: {speed}.")
        if row["refused"]:
            click.echo(f"Warning: {row['refused']:,} of the prompts got an `error` in place of a text.", err=True)
    for figures in results["bench"][-1:]:
        print_bench(Bench.model_validate(figures))


def _print_loss_curve(rows: list[dict[str, Any]]) -> None:
    width = min(shutil.get_terminal_size().columns, _WIDEST_CURVE)
    steps, losses = thinned(rows, "loss", width)
    if len(steps) < 2 or "utf" not in (sys.stdout.encoding or "").lower():
        return
    import plotext

    figure, ticks = plotext.figure, [row["step"] for row in _spread(rows)[::2]]
    figure.clear()
    figure.plot_size(width, _CURVE_HEIGHT)
    figure.title("loss")
    figure.ruler("x").ticks(ticks, list(map(str, ticks)))
    figure.draw(figure.signal(steps, losses, marker="braille").lines())
    click.echo(figure.build().string(colorless=True))


def _shortened(prompt: str) -> str:
    return prompt if len(prompt) <= _LONGEST_PROMPT_SHOWN else f"…{prompt[-_LONGEST_PROMPT_SHOWN:]}"


def _spread(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The first, the last, and evenly many between; --json has them all."""
    last = len(rows) - 1
    return rows if last <= _ROWS_SHOWN else [rows[index * last // _ROWS_SHOWN] for index in range(_ROWS_SHOWN + 1)]


@click.command()
@run_argument
@json_option
def checkpoints(run: Run, as_json: bool) -> None:
    """List a run's saved steps."""
    rows = run.checkpoints()
    if as_json:
        print_json({"checkpoints": rows})
    elif not rows:
        click.echo(f"{run.name} has no checkpoint.", err=True)
    else:
        cells = ([r["step"], "complete" if r["complete"] else "unfinished", size(r["bytes"]), r["path"]] for r in rows)
        print_table(["step", "state", "size", "path"], cells)


@click.command()
@run_argument
@click.argument("destination", metavar="[DEST]", required=False)
@click.option("--only", multiple=True, type=click.Choice(list(PARTS)), help="Copy just this part. Repeatable.")
@json_option
def collect(run: Run, destination: str | None, only: tuple[str, ...], as_json: bool) -> None:
    """Copy a run's folder to this machine.

    DEST becomes the run folder; by default it is ./RUN. Run the command again to fetch what is new.
    """
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

    console = Console(stderr=True)
    columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        copied = run.collect(
            destination or run.name, only, lambda done, total: bar.update(task, completed=done, total=total)
        )
    for step in copied["incomplete_checkpoints"]:
        click.echo(f"Checkpoint {step} was left out: its save has not finished.", err=True)
    if as_json:
        print_json(copied)
    else:
        click.echo(f"{copied['files']} files, {size(copied['bytes'])}, are in {copied['destination']}")


@click.command()
@run_argument
@click.argument("destination", metavar="DEST")
@click.option("--step", type=click.IntRange(min=1), help="The checkpoint. Default: the newest complete one.")
@click.option("--dtype", type=click.Choice(["float32", "bfloat16"]), default="float32", show_default=True)
@click.option("--adapter", is_flag=True, help="Write a LoRA run's adapter alone, in PEFT's format, not merged.")
@json_option
def export(run: Run, destination: str, step: int | None, dtype: str, adapter: bool, as_json: bool) -> None:
    """Write a checkpoint in Hugging Face's format."""
    exported = run.export(destination, step=step, dtype=dtype, adapter=adapter)
    if as_json:
        print_json(exported)
    else:
        click.echo(f"Step {exported['step']}, {size(exported['bytes'])}, is in {exported['destination']}")
