import gc
import os
from pathlib import Path

import jax
import pandas as pd
import pytest

import jaxjm as jm
from benchmarks import cohorts
from benchmarks.catalogue import CASES
from tests.helpers import SAVED, slow

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"

gc.set_threshold(50_000, 20, 100)  # tracing makes many objects that live long

jax.config.update("jax_num_cpu_devices", 3)  # simulated; only the first is used unless asked

# The older code generator compiles twice as fast. Set XLA_FLAGS, even to nothing, to do without.
if jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Run the slow tests too.")
    parser.addoption("--every-case", action="store_true", help="Test each case of the catalogue.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("it is slow: give --slow")


def pytest_generate_tests(metafunc):
    """Each model takes long to compile, so by default a few that combine every option are used."""
    if "case_name" in metafunc.fixturenames:
        every = metafunc.config.getoption("--every-case")
        names = [x for x in CASES if every or x.startswith("combined")]
        marked = [x for mark in metafunc.definition.iter_markers("slow_for") for x in mark.args]
        metafunc.parametrize("case_name", [slow(x) if x in marked else x for x in names])


@pytest.fixture(scope="session", autouse=True)
def shared_compilations(tmp_path_factory):
    """Share compiled kernels between the processes of a run, since compilation dominates.

    Set JAX_COMPILATION_CACHE_DIR to share them between runs too.
    """
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    cache_directory = os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(base_directory / "compiled")
    )
    jax.config.update("jax_compilation_cache_dir", cache_directory)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
    os.environ["JAXJM_CACHE"] = ""  # the command would otherwise write in the home folder


@pytest.fixture
def x64():
    """For tests of the kernels. The table-level calls must work without it."""
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def standard():
    return cohorts.predictor(cohorts.SCENARIOS["standard"])


@pytest.fixture
def tables():
    """Forty `standard` patients, all event-free at year 5."""
    return cohorts.at_risk(cohorts.SCENARIOS["standard"], 40)


@pytest.fixture(scope="session")
def trial():
    """Four hundred `standard` patients with their outcomes. Tests must not change them."""
    return cohorts.simulate(cohorts.SCENARIOS["standard"], 400, seed=1)


@pytest.fixture(scope="session")
def fitted(trial):
    return cohorts.model().fit(*trial)


@pytest.fixture(scope="session")
def posterior():
    """A thousand draws, given `trial`."""
    return jm.load(SAVED / "version_3" / "posterior.json")


def trial_files(trial):
    paths = [SHARED_DATA / f"{trial}_{name}.csv" for name in ("visits", "patients")]
    if not all(path.exists() for path in paths):
        pytest.skip(f"the {trial} trial's files are not in ../shared/data")
    return paths


@pytest.fixture
def pbc_files():
    return trial_files("pbc")


@pytest.fixture
def pbc(pbc_files):
    return [pd.read_csv(path) for path in pbc_files]


@pytest.fixture
def aids():
    return [pd.read_csv(path) for path in trial_files("aids")]
