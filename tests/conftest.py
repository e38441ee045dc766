import os
from pathlib import Path

import jax
import pytest

from tests import tiny

pytest_plugins = ["tests.runs"]

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_platforms", "cpu")


@pytest.fixture(scope="session", autouse=True)
def _own_compilation_cache(tmp_path_factory):
    """Runs and their samplers share compiled programs with each other, and not with the user's own runs."""
    folder = str(tmp_path_factory.mktemp("compiled"))
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)
    os.environ.update(JAX_COMPILATION_CACHE_DIR=folder, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    os.environ.update(JAX_PLATFORMS="cpu")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def data():
    """Samples of ALFWorld, WebShop, GSM8K and MuSiQue, whose licences keep them out of this repository."""
    folder = Path(os.environ.get("AGENTRL_TEST_DATA", "none")).resolve()
    if not (folder / "alfworld").is_dir():
        pytest.skip("AGENTRL_TEST_DATA does not name the sample data")
    return folder


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI must supply what this test needs: {report.longrepr}"
    return report
