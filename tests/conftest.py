import gc
import itertools
import os
from pathlib import Path

import pytest
from hypothesis import settings

from crosstune.cli.main import main
from crosstune.testing import tiny_model

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

SHARED_DATA = Path(os.environ.get("CROSSTUNE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
TESTS_DONE = itertools.count(1)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    # Parallel workers share one, so that each jax program is compiled once.
    base = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            "CROSSTUNE_CACHE", str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")
        )
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could show the difference. Processes that tests start still make the real call."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"needs the public datasets in {SHARED_DATA}; CROSSTUNE_TEST_DATA names another folder")
    return SHARED_DATA


@pytest.fixture(params=["torch", "jax"])
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def cli(capsys):
    """Runs the command in this process, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return ended.value.code, *capsys.readouterr()

    return run


def pytest_collection_finish():
    """The frameworks' millions of objects live to the end, and collections needn't walk them each time."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """So does most of what a test leaves in their caches. Otherwise each `gc.collect()` takes seconds."""
    result = yield
    if next(TESTS_DONE) % 500 == 0:  # For what has become garbage since it was frozen.
        gc.unfreeze()
    if gc.collect():
        gc.collect()  # A dead object takes its entries in weak caches along, and they are garbage too.
    gc.freeze()
    return result
