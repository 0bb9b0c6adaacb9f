import os
import shutil
import tempfile
from pathlib import Path

import hypothesis
import jax
import pytest

from satjax.training import allocator

os.environ["JAX_PLATFORMS"] = "cpu"  # For the processes that the tests start.
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
allocator.keep_freed_memory()  # As the command does. Training in this process is slower without it.
hypothesis.settings.register_profile("quick", deadline=None, derandomize=True, max_examples=25, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    """The default tests spend most of their time in LLVM, on programs that run for a few steps."""
    if config.option.markexpr == "not slow":
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
        jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session", autouse=True)
def private_cache():
    """The tests, and the processes that they start, share one cache that is not the user's."""
    folder = os.environ["SATJAX_CACHE_DIR"] = tempfile.mkdtemp(prefix="satjax-tests-")
    os.environ["TRITON_CACHE_DIR"] = f"{folder}/triton"
    jax.config.update("jax_compilation_cache_dir", f"{folder}/compiled")
    yield
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SATJAX_TEST_DATA"):
        pytest.skip("SATJAX_TEST_DATA does not name the folder of real imagery")
    return Path(os.environ["SATJAX_TEST_DATA"]).resolve()
