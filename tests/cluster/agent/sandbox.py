"""The arguments with which bubblewrap gives a container its own root, host name, user and process tree."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

SYSTEM_FOLDERS = ("/bin", "/etc", "/lib", "/lib64", "/sbin", "/sys", "/usr")


@dataclass(frozen=True)
class Mount:
    source: Path
    target: Path
    read_only: bool = False


def arguments(
    *,
    image_paths: Sequence[str],
    mounts: Sequence[Mount],
    env: Mapping[str, str],
    hostname: str,
    user: int,
    group: int,
    working_dir: str,
    read_only_root: bool,
    is_first_process: bool,
) -> list[str]:
    # The command is PID 1, as in a real container: it ignores SIGTERM unless it has a handler.
    result = [
        "--unshare-pid",
        *["--as-pid-1"] * is_first_process,
        "--unshare-ipc",
        "--unshare-uts",
        "--hostname",
        hostname,
    ]
    result += ["--unshare-user", "--uid", str(user), "--gid", str(group), "--cap-drop", "ALL", "--die-with-parent"]
    result += ["--proc", "/proc", "--dev", "/dev", "--dir", "/tmp", "--dir", env.get("HOME", "/")]

    targets = [mount.target for mount in mounts]
    roots = {Path(path) for path in (*SYSTEM_FOLDERS, *image_paths) if Path(path).exists()}
    steps = [step for root in roots if roots.isdisjoint(root.parents) for step in _expose(root, targets)]
    steps += [("--ro-bind" if mount.read_only else "--bind", mount.source, mount.target) for mount in mounts]
    # Parents first, so that a volume on /tmp or /root does not hide a Python that is installed below it.
    for step in sorted(steps, key=lambda step: step[-1]):
        result += map(str, step)

    result += ["--dir", working_dir, "--chdir", working_dir, "--clearenv"]
    for name, value in env.items():
        result += ["--setenv", name, value]
    return [*result, "--remount-ro", "/"] if read_only_root else result


def _expose(path: Path, targets: list[Path]) -> Iterator[tuple[str, Path, Path]]:
    if path in targets:
        return
    if not any(path in target.parents for target in targets):
        yield "--ro-bind-try", path, path
        return
    # A mount point cannot be made in a folder of the host's, so that folder is rebuilt from its entries.
    for entry in path.iterdir():
        if not entry.is_symlink():
            yield from _expose(entry, targets)
        elif entry not in targets:
            yield "--symlink", entry.readlink(), entry
