"""recipes, models, slices, schema"""

import contextlib

import click

from tpuctl.commands.options import json_option
from tpuctl.commands.printing import magnitude, print_json, print_table
from tpuctl.spec.errors import InputError, suggest
from tpuctl.spec.loading import load, shipped_recipes
from tpuctl.spec.presets import PRESETS
from tpuctl.spec.schema import json_schema
from tpuctl.spec.slices import GIB, Slice, SliceError, common_slices, resolve_slice


@click.command()
@click.argument("name", required=False)
@json_option
def recipes(name: str | None, as_json: bool) -> None:
    """List the shipped recipes, or print one."""
    shipped = shipped_recipes()
    if name and name not in shipped:
        raise InputError(f"No shipped recipe is called `{name}`.", suggest(name, shipped))
    if name and not as_json:
        click.echo(shipped[name].read_text(encoding="utf-8"), nl=False)
        return
    rows = [
        {
            "name": key,
            "model": recipe.model and (recipe.model.name or recipe.model.weights),
            "slice": str(recipe.slice.resolve()),
            "description": path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# "),
            "path": str(path),
        }
        for key, path in shipped.items()
        if name in (None, key)
        for recipe in [load(path)]
    ]
    if as_json:
        print_json({"recipes": rows})
    else:
        print_table(["name", "model", "slice", "does"], (list(row.values())[:4] for row in rows))


@click.command()
@json_option
def models(as_json: bool) -> None:
    """List the model presets."""
    if as_json:
        rows = [{"name": name, "parameters": shape.parameters, **shape.model_dump()} for name, shape in PRESETS.items()]
        print_json({"models": rows})
        return
    print_table(
        ["name", "family", "parameters", "layers", "width", "heads", "kv heads", "vocabulary", "positions"],
        (
            [
                name,
                s.family,
                magnitude(s.parameters),
                s.layers,
                s.width,
                s.heads,
                s.kv_heads,
                s.vocab_size,
                s.max_positions,
            ]
            for name, s in PRESETS.items()
        ),
    )


@click.command()
@click.option("--zone", help="Only those that Google's TPU API offers there.")
@json_option
def slices(zone: str | None, as_json: bool) -> None:
    """List the TPU slices.

    v4, v5p and tpu7x also come in every other multiple of 64 chips. `cpu-N` is N emulated devices, and `gpu-N` a
    machine's GPUs.
    """
    shapes = _offered_in(zone) if zone is not None else common_slices()
    rows = [
        {
            "name": shape.name,
            "generation": generation.name,
            "topology": shape.topology,
            "chips": shape.chips,
            "devices": shape.devices,
            "hosts": shape.hosts,
            "chips_per_host": shape.chips_per_host,
            "hbm_bytes": generation.hbm_bytes,
            "machine_type": shape.machine_type,
            "gke_accelerator": generation.gke_accelerator,
        }
        for usual in shapes
        for shape in [usual, *([resolve_slice(usual.name, chips_per_host=4)] if usual.has_two_host_shapes else [])]
        if (generation := shape.generation)
    ]
    if as_json:
        print_json({"slices": rows})
        return
    keys = ("name", "topology", "chips", "devices", "hosts", "chips_per_host", "machine_type")
    print_table(
        [*(key.replace("_", " ") for key in keys), "HBM a chip"],
        ([*(row[key] for key in keys), f"{int(str(row['hbm_bytes'])) // GIB} GiB"] for row in rows),
    )


def _offered_in(zone: str) -> list[Slice]:
    from tpuctl.cloud.tpu_api import TpuApi
    from tpuctl.spec.settings import load_settings

    settings, shapes = load_settings(zone=zone), []
    for name in TpuApi(settings.required("project"), settings.required("zone")).offered():
        with contextlib.suppress(SliceError):  # v2 and v3
            shapes.append(resolve_slice(name))
    offers = "these, whatever its stock" if shapes else "none; check the zone's name"
    click.echo(f"{settings.zone} offers {offers}. This API does not know tpu7x.", err=True)
    return sorted(shapes, key=lambda shape: (shape.name.partition("-")[0], shape.chips))


@click.command()
@json_option
def schema(as_json: bool) -> None:
    """Print the recipe's JSON Schema, for editors."""
    print_json(json_schema())
