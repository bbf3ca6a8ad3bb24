import os
from pathlib import Path

import pytest
from helpers import TINY_CNN, write_images
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STOKER_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session", autouse=True)
def _own_shared_caches(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STOKER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("HF_DATASETS_CACHE", str(tmp_path_factory.mktemp("datasets")))
        yield


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("STOKER_TEST_DATA")
    if not folder:
        pytest.skip("STOKER_TEST_DATA is not set, so there is no real data to test on")
    return Path(os.environ.get("PWD", "."), folder).resolve()


@pytest.fixture
def photos(tmp_path):
    """21 training and 9 validation images, which no batch size in the tests divides."""
    write_images(tmp_path / "photos/train", per_class=7, seed=0)
    write_images(tmp_path / "photos/val", per_class=3, seed=1)
    return tmp_path / "photos"


@pytest.fixture
def keys(photos):
    return TINY_CNN | {"data.train": photos / "train", "data.val": photos / "val", "run.dir": "run"}


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """A finished run that tests only read, with its data beside it."""
    import stoker

    folder = tmp_path_factory.mktemp("trained")
    write_images(folder / "train", per_class=12, seed=0)
    write_images(folder / "val", per_class=5, seed=1)
    places = {"data.train": folder / "train", "data.val": folder / "val", "run.dir": folder / "run"}
    return stoker.train("classify", TINY_CNN, places, {"train.steps": 30, "train.lr": 0.01})
