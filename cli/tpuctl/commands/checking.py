"""validate, render"""

import sys
from dataclasses import asdict
from functools import partial

import click

from tpuctl.commands.options import image_option, json_option, name_option, output_option, recipe_argument, set_option
from tpuctl.commands.printing import print_json
from tpuctl.spec.errors import RecipeError
from tpuctl.spec.loading import load
from tpuctl.spec.mesh import describe_mesh
from tpuctl.spec.resolution import resolved
from tpuctl.spec.settings import load_settings


@click.command()
@recipe_argument
@set_option
@click.option("--remote", is_flag=True, help="Also look at files in buckets and on the hub.")
@output_option
@json_option
def validate(source: str, changes: tuple[str, ...], remote: bool, output: str | None, as_json: bool) -> None:
    """Check a recipe and its local files, and report every mistake."""
    from tpuctl.backends.preflight import check_files, warn_of_waste
    from tpuctl.plan.search import with_choices_made
    from tpuctl.store.output import Output

    settings = load_settings(output=output)
    try:
        recipe = load(source, changes, partial(check_files, output=Output(settings.runs_location), remote=remote))
    except RecipeError as error:
        if not as_json:
            raise
        print_json(
            {"valid": False, "problems": [asdict(problem) | {"key": problem.dotted_key} for problem in error.problems]}
        )
        sys.exit(error.exit_status)
    warn_of_waste(recipe)
    recipe = resolved(with_choices_made(recipe), settings.chips_per_host)
    if as_json:
        print_json({"valid": True, "problems": [], "recipe": recipe.as_data()})
        return
    slice_ = recipe.slice.resolve()
    mesh = describe_mesh(recipe.parallelism.resolve(slice_))
    work = ", ".join(recipe.tasks) or "command"
    hosts = f"{slice_.total_hosts} host{'s' * (slice_.total_hosts > 1)}"
    click.echo(f"{source} is valid: {work} on {slice_} ({hosts}{f', {mesh}' if mesh and not recipe.command else ''}).")


@click.command()
@recipe_argument
@set_option
@name_option
@image_option
@output_option
@json_option
def render(source: str, changes: tuple[str, ...], name: str | None, as_json: bool, **flags: str | None) -> None:
    """Print a recipe's Kubernetes manifests, offline."""
    from tpuctl.manifests.jobset import parse_manifests
    from tpuctl.manifests.preview import preview

    text = preview(load(source, changes), name, load_settings(**flags))
    if as_json:
        print_json({"apiVersion": "v1", "kind": "List", "items": parse_manifests(text)})
    else:
        click.echo(text, nl=False)
