"""The TPU compiler's memory figure, without waiting for its machine code.

The compiler places every buffer before it generates code, which takes nine tenths of its time. This reads the report
that it dumps at that point, and ends it. The report's total is within 0.01% of `memory_analysis()`.
"""

import re
import subprocess
import time
from pathlib import Path


def early_memory(command: list[str], environment: dict[str, str], folder: Path, module: str) -> int | None:
    """Arguments + temporaries + outputs − aliased, of the program of that name; None if there is no report."""
    flags = f"--xla_dump_to={folder / 'dump'} --xla_dump_hlo_module_re={module}"
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment | {"XLA_FLAGS": flags}, cwd=folder, stdout=log, stderr=log)
    try:
        while process.poll() is None and not list(folder.glob("dump/*after_buffer_assignment.txt")):
            time.sleep(0.1)
        reports = [file.read_text() for file in folder.glob("dump/*memory-usage-report.txt")]
    finally:
        process.kill()
        process.wait()
    return int(re.search(r"Total bytes: (\d+)", reports[0])[1]) if reports else None
