"""No trace from a real TPU is at hand. This one is built to xprof's schema, and read by xprof's own converter."""

import pytest
from jax.profiler import ProfileData

from tests.store.runs import new_run
from tpuctl.insight.profile import summarise_profile
from tpuctl.spec.errors import TpuctlError
from tpuctl.store.places import place
from tpuctl.store.run_folder import STEP_SPAN

MS = 10**9  # picoseconds


def event(kind, start, length):
    return f"events {{ metadata_id: {kind} offset_ps: {start * MS} duration_ps: {length * MS} }}"


def op(number, name, source):
    stats = (
        f"stats {{ metadata_id: 1 uint64_value: 1 }} stats {{ metadata_id: 2 uint64_value: {number} }} "
        f'stats {{ metadata_id: 3 str_value: "{source}" }}'
    )
    names = f'name: "%{name} = f32[] op()" display_name: "{name}"'
    return f"event_metadata {{ key: {number} value {{ id: {number} {names} {stats} }} }}"


def tpu_plane(index):
    # In each of two steps, a loop of 8 ms holds a fusion of 6 ms.
    events = " ".join(event(1, start, 8) + event(2, start + 1, 6) for start in (0, 10))
    names = enumerate(("program_id", "symbol_id", "tf_op"), 1)
    stats = " ".join(f'stat_metadata {{ key: {key} value {{ id: {key} name: "{name}" }} }}' for key, name in names)
    ops = op(1, "while.1", "jit(train_step)/while:") + op(2, "fusion.7", "jit(train_step)/mlp/dot_general:")
    return (
        f'planes {{ id: {index} name: "/device:TPU:{index}" lines {{ id: 1 name: "XLA Ops" {events} }} {ops} {stats} }}'
    )


HOST_PLANE = (
    f'planes {{ id: 9 name: "/host:CPU" lines {{ id: 1 name: "python" {event(1, 0, 9)} {event(1, 9, 11)} }} '
    f'event_metadata {{ key: 1 value {{ id: 1 name: "{STEP_SPAN}" }} }} }}'
)


def summary_of(tmp_path, content, hosts=1):
    folder = new_run(place(tmp_path), hosts=hosts)
    (tmp_path / "trace").write_bytes(
        content if isinstance(content, bytes) else ProfileData.text_proto_to_serialized_xspace(content)
    )
    folder.add_trace(0, 5, 0, tmp_path / "trace")
    return summarise_profile(folder, tmp_path / "fetched")


def test_a_tpu_trace_gives_each_ops_own_time_for_one_step_on_one_chip(tmp_path, capfd):
    summary = summary_of(tmp_path, tpu_plane(0) + tpu_plane(1) + HOST_PLANE)
    assert (summary.steps, summary.step_seconds, summary.warnings) == (2, pytest.approx(0.010), [])
    assert {op.name: op.seconds for op in summary.top_ops} == pytest.approx({"fusion.7": 0.006, "while.1": 0.002})
    assert "mlp/dot_general" in summary.top_ops[0].source
    assert capfd.readouterr().err == ""


def test_an_empty_or_partial_profile_is_named_and_not_shown_as_zeros(tmp_path):
    summary = summary_of(tmp_path, 'planes { name: "/host:CPU" }', hosts=2)
    assert (summary.step_seconds, summary.top_ops) == (None, [])
    assert [warning[:20] for warning in summary.warnings] == [
        "The trace holds no w",
        "The trace holds no o",
        "Only 1 of 2 hosts sa",
    ]


def test_a_damaged_trace_is_refused(tmp_path):
    with pytest.raises(TpuctlError, match="cannot read"):
        summary_of(tmp_path, b"\x0a\xff\xff not a trace")


def test_a_run_without_a_trace_says_why(tmp_path):
    with pytest.raises(TpuctlError, match="has not come past step 7"):
        summarise_profile(new_run(place(tmp_path)), None)
