"""The installer, the clean-up of servers, and the workflow's lint."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster import tools
from tests.cluster.processes import wait_for

CHECKOUT = Path(__file__).parents[2]


def test_a_missing_installer_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUCTL_TEST_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tools.ToolError, match="need `micromamba`"):
        tools.conda_env("any", ["etcd"])
    with pytest.raises(tools.ToolError, match="need `go`"):
        tools.fake_gcs_server()


def test_a_broken_install_is_redone_and_a_whole_one_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("TPUCTL_TEST_CACHE", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    micromamba = tmp_path / "micromamba"
    micromamba.touch(0o755)

    micromamba.write_text('#!/bin/sh\nmkdir "$4"; touch "$4/half"; echo interrupted; exit 1\n')
    with pytest.raises(tools.ToolError, match="interrupted"):
        tools.conda_env("env", ["a"])
    micromamba.write_text('#!/bin/sh\nmkdir "$4"\n')
    prefix = tools.conda_env("env", ["a"])
    assert not (prefix / "half").exists()
    micromamba.write_text("#!/bin/sh\nexit 1\n")
    assert tools.conda_env("env", ["a"]) == prefix


def test_a_server_dies_with_its_killed_parent(tmp_path):
    script = """
import pathlib, sys, time
from tests.cluster.processes import Server
print(Server(pathlib.Path(sys.argv[1]), "sleep", "60").process.pid, flush=True)
time.sleep(60)
"""
    command = [sys.executable, "-c", script, tmp_path / "log"]
    with subprocess.Popen(command, cwd=CHECKOUT, stdout=subprocess.PIPE) as parent:
        server = psutil.Process(int(parent.stdout.readline()))
        wait_for(lambda: server.name() == "sleep", 10, "the server to start")
        parent.kill()

    def ended():
        try:
            return server.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(ended, 10, "the server to end")


@pytest.mark.slow
def test_workflows_pass_actionlint():
    workflows = sorted((CHECKOUT / ".github" / "workflows").glob("*.yml"))
    assert workflows
    result = subprocess.run([tools.actionlint(), *workflows], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
