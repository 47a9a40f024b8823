"""Run by MaxText's own Python: its `train_compile`, with the compiled step's memory and HLO written to a folder.

python maxtext_compile.py FOLDER base.yml key=value …
"""

import json
import sys
import time
from pathlib import Path

from maxtext.trainers.pre_train import train_compile

folder, compile_step = Path(sys.argv[1]), train_compile.jit_and_compile


def recording(*arguments, **options):
    compiled = compile_step(*arguments, **options)
    finished, memory = time.time(), compiled.memory_analysis()
    (folder / "train.hlo").write_text(compiled.as_text())
    figures = {"finished": finished, "temporary_bytes": memory.temp_size_in_bytes}
    (folder / "figures.json").write_text(json.dumps(figures | {"argument_bytes": memory.argument_size_in_bytes}))
    return compiled


train_compile.jit_and_compile = recording
train_compile.main([sys.argv[0], *sys.argv[2:]])
