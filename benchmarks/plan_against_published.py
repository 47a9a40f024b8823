"""Sets `tpuctl plan`'s step time beside the speeds that MaxText publishes (docs/reference/models/tiering.md).

That table names no batch, so this assumes four sequences a chip, plain fsdp and `remat: auto`.
"""

import tpuctl

# Model, slice, its chips, length, and the published tokens a second on a chip.
PUBLISHED = (
    ("llama3.1-8b", "v6e-256", 256, 8192, 7207),
    ("llama3.1-70b", "v6e-256", 256, 8192, 960),
    ("llama2-70b", "v6e-256", 256, 4096, 900),
    ("llama2-70b", "v5p-1024", 512, 4096, 692),
)

for model, slice_, chips, length, published in PUBLISHED:
    plan = tpuctl.plan_recipe(
        tpuctl.Recipe(model=model, slice=slice_, train={"batch_size": 4 * chips, "sequence_length": length})
    )
    speed = plan.tasks["train"].tokens_per_second / chips
    print(
        f"{model:13} {slice_:9} {length}  remat {plan.remat:12} {speed:5.0f} tokens/s a chip against {published:5}: "
        f"the step time is off by {published / speed - 1:+.0%}"
    )
