"""The pytest plugin: an empty project, and a command line that has only its credentials."""

import pytest

from tests.support import InProcessCli


@pytest.fixture
def cloud(request, tmp_path, gcs):
    from tests.cluster import tools
    from tests.google_cloud.cloud import Cloud

    if request.node.get_closest_marker("cluster"):  # While there is still a way to the packages.
        tools.install_all()
    with Cloud(tmp_path, gcs) as running:
        yield running


@pytest.fixture
def newcomer(tmp_path, cloud, monkeypatch):
    from tpuctl.cloud import apis

    own = {"TPUCTL_SETTINGS": str(tmp_path / "settings.yaml"), "KUBECONFIG": str(tmp_path / "kubeconfig")}
    for name, value in (cloud.env | own).items():
        monkeypatch.setenv(name, value)
    apis._default.cache_clear()
    yield InProcessCli(tmp_path)
    apis._default.cache_clear()
