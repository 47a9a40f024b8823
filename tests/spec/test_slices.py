import csv
import math
import os

import pytest

from tests.support import SHARED
from tpuctl.spec.slices import SliceError, common_slices, resolve_slice


def test_slices_agree_with_the_published_table():
    table = SHARED / "facts/slices.csv"
    if not table.exists() and not os.environ.get("CI"):
        pytest.skip("the table of slices is not beside the checkout")
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len(rows) == 41
    for row in rows:
        shape = resolve_slice(row["name"], chips_per_host=4 if row["topology"] == "2x4" else None)
        computed = (shape.generation.name, shape.topology, shape.chips, shape.hosts, shape.chips_per_host)
        assert [*map(str, computed), shape.generation.gke_accelerator, shape.machine_type] == list(row.values())[1:]


@pytest.mark.parametrize("shape", common_slices(), ids=str)
def test_hosts_times_chips_is_the_topology(shape):
    assert shape.hosts * shape.chips_per_host == math.prod(map(int, shape.topology.split("x")))


@pytest.mark.parametrize(
    ("arguments", "topology", "hosts", "machine"),
    [
        ({"name": "v5e-1"}, "1x1", 1, "ct5lp-hightpu-1t"),
        ({"name": "V5LitePod-4"}, "2x2", 1, "ct5lp-hightpu-4t"),
        ({"name": "v5e-8"}, "2x4", 1, "ct5lp-hightpu-8t"),
        ({"name": "v6e-8"}, "2x4", 1, "ct6e-standard-8t"),
        ({"name": "v6e-8", "chips_per_host": 4}, "2x4", 2, "ct6e-standard-4t"),
        ({"name": "v6e-8", "count": 2}, "2x4", 4, "ct6e-standard-4t"),
        ({"name": "v5p-384"}, "4x4x12", 48, "ct5p-hightpu-4t"),
        ({"name": "v4-512", "topology": "4x4x16"}, "4x4x16", 64, "ct4p-hightpu-4t"),
        ({"name": "TPU7x-2"}, "1x1x1", 1, "tpu7x-standard-1t"),
        ({"name": "tpu7x-18432"}, "16x24x24", 2304, "tpu7x-standard-4t"),
        ({"name": "cpu-8", "chips_per_host": 2}, None, 4, None),
    ],
)
def test_shapes_beyond_the_table(arguments, topology, hosts, machine):
    shape = resolve_slice(**arguments)
    assert (shape.topology, shape.total_hosts, shape.machine_type) == (topology, hosts, machine)


@pytest.mark.parametrize(
    ("arguments", "devices", "a_host", "policy"),
    [
        ({"name": "tpu7x-8"}, 8, 8, None),
        ({"name": "tpu7x-16", "count": 2}, 32, 8, "tpu7x-16-2x2x2-placement-policy"),
        ({"name": "tpu7x-512", "topology": "4x4x16"}, 512, 8, "tpu7x-512-4x4x16-placement-policy"),
        ({"name": "v5p-16"}, 8, 4, None),
        ({"name": "cpu-8", "chips_per_host": 2}, 8, 2, None),
    ],
)
def test_only_tpu7x_has_two_devices_a_chip_and_a_placement_policy(arguments, devices, a_host, policy):
    shape = resolve_slice(**arguments)
    assert (shape.total_devices, shape.devices_per_host, shape.placement_policy) == (devices, a_host, policy)


@pytest.mark.parametrize(
    ("arguments", "field", "says"),
    [
        ({"name": "v5e-12"}, "type", "v5e-8 and v5e-16"),
        ({"name": "v4-4"}, "type", "counts cores"),
        ({"name": "tpu7x-4"}, "type", "tpu7x-2 and tpu7x-8 .the number counts cores"),
        ({"name": "tpu7x-8", "count": 2}, "count", "several hosts"),
        ({"name": "tpu7x-16", "chips_per_host": 8}, "chips_per_host", "Use 4"),
        ({"name": "v7x-8"}, "type", "`tpu7x-8`"),
        ({"name": "v6e-512"}, "type", "v6e-256"),
        ({"name": "v5e8"}, "type", "`v5e-8`"),
        ({"name": "v5e-16", "topology": "2x8"}, "topology", "4x4"),
        ({"name": "v5e-16", "chips_per_host": 8}, "chips_per_host", "Use 4"),
        ({"name": "v6e-4", "count": 2}, "count", "several hosts"),
        ({"name": "v6e-8", "count": 2, "chips_per_host": 8}, "count", "chips_per_host: 4"),
        ({"name": "cpu-8", "chips_per_host": 3}, "chips_per_host", "1, 2, 4 or 8"),
    ],
)
def test_impossible_slices_are_refused_with_the_nearest(arguments, field, says):
    with pytest.raises(SliceError, match=says) as caught:
        resolve_slice(**arguments)
    assert caught.value.field == field
