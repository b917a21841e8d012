import multiprocessing
import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(HF_HUB_OFFLINE="1", NO_ALBUMENTATIONS_UPDATE="1", AWS_EC2_METADATA_DISABLED="true")
os.environ["LIGHTLY_DID_VERSION_CHECK"] = "True"  # older versions ask their server
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    for pattern in (".*LeafSpec", ".*exists and is not empty", "Total length of `list`", ".*ckpt_path"):
        config.addinivalue_line("filterwarnings", f"ignore:{pattern}")
    config.addinivalue_line("markers", "cuda: needs a GPU, and is skipped without one")


@pytest.fixture(scope="session", autouse=True)
def _private_caches(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    os.environ.update(DATAMODULES_HOME=str(home / "ours"), HF_HOME=str(home / "hf"))


@pytest.fixture(autouse=True)
def _own_folder_and_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = dict(os.environ)
    yield
    for name in os.environ.keys() - before.keys():  # seed_everything and Lightning's launchers leave some
        del os.environ[name]


@pytest.fixture(scope="session")
def _drawn(tmp_path_factory):
    from datamodules.tools import draw_demo

    return draw_demo(tmp_path_factory.mktemp("demo"))


@pytest.fixture
def demo(_drawn, tmp_path):
    """The manual's data, in the working folder."""
    (tmp_path / "demo").symlink_to(_drawn)


@pytest.fixture(autouse=True, scope="session")
def _forked_workers():
    """Tests give closures to workers, which Python 3.14's default cannot send. Other methods have their own tests."""
    multiprocessing.set_start_method("fork", force=True)
