"""Lines that grow over time, in a store that cannot append.

A journal is a folder of numbered chunks with one writer. The last chunk is rewritten, longer each time, until it is
full; so the objects stay few, and a reader can go on from a byte offset.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import Self

from tpuctl.spec.errors import TpuctlError
from tpuctl.store.places import DiskPlace, Place

CHUNK_BYTES = 128 * 1024


def write_interval(folder: Place) -> float:
    """Seconds between rewrites of one file. GCS takes about one write a second to an object."""
    return 0.4 if isinstance(folder, DiskPlace) else 3.0


class Periodic:
    """Calls `write` from a thread while the block runs, and once more at its end."""

    def __init__(self, write: Callable[[], None], seconds: float) -> None:
        self._write, self._seconds = write, seconds
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._repeat, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()
        self._write()

    def _repeat(self) -> None:
        while not self._ended.wait(self._seconds):
            try:
                self._write()
            except (TpuctlError, OSError) as error:
                print(f"tpuctl: {error}\n  The next write will try again.", file=sys.stderr)


class JournalWriter:
    def __init__(self, folder: Place, suffix: str) -> None:
        self._folder, self._suffix = folder, suffix
        # An earlier writer's chunks stay as they are.
        self._number = max((int(PurePosixPath(name).stem) + 1 for name in folder.files()), default=0)
        self._written = b""
        self._pending: list[bytes] = []
        self._flushing = threading.Lock()

    def append(self, line: str) -> None:
        self._pending.append(line.encode(errors="replace") + b"\n")

    def flush(self) -> None:
        with self._flushing:
            if not (count := len(self._pending)):
                return
            data = self._written + b"".join(self._pending[:count])
            (self._folder / f"{self._number:06}{self._suffix}").write(data)
            del self._pending[:count]
            self._written = data
            if len(data) >= CHUNK_BYTES:
                self._number, self._written = self._number + 1, b""

    def flushing(self) -> Periodic:
        return Periodic(self.flush, write_interval(self._folder))


class JournalReader:
    """Follows every journal below a folder, with one listing a call."""

    def __init__(self, folder: Place, wanted: Callable[[str], bool] = lambda _: True) -> None:
        self._folder, self._wanted = folder, wanted
        self._offsets: dict[str, int] = {}

    def new_lines(self, tail: int | None = None) -> Iterator[tuple[str, str]]:
        """(journal, line), journal by journal. With `tail`, chunks before a journal's last so many lines go unread."""
        journals: dict[str, dict[str, int]] = {}
        for name, size in self._folder.files().items():
            journal, _, chunk = name.rpartition("/")
            if chunk[:6].isdigit() and size > self._offsets.get(name, 0) and self._wanted(journal):
                journals.setdefault(journal, {})[name] = size
        with ThreadPoolExecutor(8) as pool:
            for journal, chunks in journals.items():
                read = pool.map(self._read, chunks) if tail is None else self._read_last(chunks, tail)
                yield from ((journal, line) for lines in read for line in lines)

    def _read(self, chunk: str) -> list[str]:
        offset = self._offsets.get(chunk, 0)
        data = (self._folder / chunk).read(offset)
        self._offsets[chunk] = offset + len(data)
        return data.decode(errors="replace").split("\n")[:-1]

    def _read_last(self, chunks: dict[str, int], count: int) -> Iterator[list[str]]:
        self._offsets |= dict(list(chunks.items())[:-1])
        lines: list[str] = []
        for chunk in reversed(chunks):
            self._offsets.pop(chunk, None)
            lines = self._read(chunk) + lines
            if len(lines) >= count:
                break
        yield lines
