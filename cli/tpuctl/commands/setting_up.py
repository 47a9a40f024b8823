"""doctor, image"""

import sys

import click

from tpuctl.cloud.image import BUILDERS, build_image
from tpuctl.commands.options import image_option, json_option, output_option, set_option
from tpuctl.commands.printing import print_facts, print_json
from tpuctl.spec.loading import load
from tpuctl.spec.settings import TPU_VM, load_settings, save_settings, settings_file


@click.command()
@click.argument("source", metavar="[RECIPE]", required=False)
@set_option
@output_option
@image_option
@click.option("--on", type=click.Choice(["kubernetes", TPU_VM], case_sensitive=False), help="Default: the settings'.")
@json_option
def doctor(source: str | None, changes: tuple[str, ...], as_json: bool, **flags: str | None) -> None:
    """Check credentials, bucket, image and cluster, with each fix.

    With a recipe, it also looks for its node pools and its queue. It exits with 1 if a check fails.
    """
    from tpuctl.insight.doctor.examining import examine

    checks = []
    for check in examine(load_settings(**flags), load(source, changes) if source else None):
        checks.append(check)
        if not as_json:
            text = f"{check.name}: {check.message}" + f"\n{check.fix}" * bool(check.fix)
            print_facts({check.verdict: text})
    passed = all(check.verdict != "failed" for check in checks)
    if as_json:
        print_json({"passed": passed, "checks": [check.model_dump() for check in checks]})
    sys.exit(0 if passed else 1)


@click.group()
def image() -> None:
    """Build the workload's image."""


@image.command()
@click.option("--push", is_flag=True, help="Push it, and make it the image of later launches.")
@click.option("--registry", metavar="HOST/PATH", help="Where it goes. Default: the settings'.")
@click.option("--base", metavar="IMAGE", help="What it starts from; its `python` must be 3.12. Default: Python's own.")
@click.option("--builder", type=click.Choice(BUILDERS), help="Default: the first of these on PATH.")
@json_option
def build(push: bool, registry: str | None, base: str | None, builder: str | None, as_json: bool) -> None:
    """Build the image from the installed tpuctl, unless it is already built."""
    registry = load_settings(registry=registry).registry
    built = build_image(registry, push=push, base=base, builder=builder)
    print_json(built.model_dump()) if as_json else click.echo(built.image)
    if push and registry:
        save_settings(image=built.image, registry=registry)
        click.echo(f"It is now the `image` in {settings_file()}.", err=True)
        if (used := load_settings().image) != built.image:
            click.echo(f"Warning: TPUCTL_IMAGE still makes launches use {used}.", err=True)
