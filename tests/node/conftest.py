import shutil
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.simulation import World

_MEMORY = Path("/dev/shm")


@pytest.fixture(scope="session")
def fast_folder():
    """In memory where that is to be had, since every write to the store waits for the disk."""
    with tempfile.TemporaryDirectory(prefix="odf-", dir=_MEMORY if _MEMORY.is_dir() else None) as folder:
        yield Path(folder)


def _migrated(folder, url):
    with closing(World(folder, url)) as world, world.node.store.read():
        return url


@pytest.fixture(scope="session")
def sqlite_template(fast_folder):
    _migrated(fast_folder, f"sqlite:///{fast_folder}/template.db")
    return fast_folder / "template.db"


@pytest.fixture(scope="session")
def postgres_template(postgres, fast_folder):
    return _migrated(fast_folder, postgres.new_database())


@pytest.fixture
def backend():
    """A module overrides this to run on both databases."""
    return "sqlite"


@pytest.fixture
def store_url(request, backend, fast_folder, sqlite_template):
    """An empty store that is already migrated."""
    if backend == "postgres":
        yield request.getfixturevalue("postgres").new_database(request.getfixturevalue("postgres_template"))
        return
    with tempfile.TemporaryDirectory(dir=fast_folder) as folder:
        yield f"sqlite:///{shutil.copy(sqlite_template, folder)}"


@pytest.fixture
def new_world(store_url, tmp_path):
    """Makes a world with some settings. All worlds of one test share the store and the manifest folder."""
    worlds = []

    def make(**settings):
        worlds.append(World(tmp_path / "odf", store_url, **settings))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


@pytest.fixture
def world(new_world):
    return new_world()
