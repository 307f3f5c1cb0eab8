"""The command line keeps compiled kernels between runs, and never mistakes one for another."""

import gc
import io
import os
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest

from benchmarks import cohorts
from benchmarks.catalogue import CASES
from jaxjm.execution import cache
from jaxjm.importing import without_collecting

TRACED = []


def scaled(factor, parts):
    TRACED.append(factor)
    return {"sum": factor * (parts[0] + parts[1]), "none": None}


@pytest.fixture
def traces(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_traces", tmp_path)
    TRACED.clear()
    return tmp_path


def call(factor, parts):
    """As a new process would, which has compiled nothing."""
    return jax.jit(cache.remembered(partial(scaled, factor)))(parts)


def test_a_function_is_traced_once(traces):
    assert call(2, (1.0, 2.0)) == {"sum": 6, "none": None}
    assert call(2, (3.0, 4.0)) == {"sum": 14, "none": None}
    assert TRACED == [2]


def test_other_settings_shapes_types_or_structures_are_traced_anew(traces):
    ones = np.ones(2, np.float32)
    assert call(2, (ones, ones))["sum"].tolist() == [4, 4]
    assert call(3, (ones, ones))["sum"].tolist() == [6, 6]
    assert call(2, (ones[:1], ones[:1]))["sum"].tolist() == [4]
    assert call(2, (ones.astype(np.int32),) * 2)["sum"].dtype == np.int32
    assert call(2, [ones, ones])["sum"].tolist() == [4, 4]
    with jax.enable_x64(True):
        assert call(2, (ones, ones))["sum"].tolist() == [4, 4]
    assert len(TRACED) == len(list(traces.iterdir())) == 6


def test_a_result_is_worked_out_once(traces):
    found = [cache.kept(scaled, factor, (1, 2))["sum"] for factor in (2, 3, 2)]
    assert found == [6, 9, 6] and TRACED == [2, 3]


def test_closures_are_not_kept(traces):
    found = [jax.jit(cache.remembered(lambda x, k=k: k * x))(1.0) for k in (2, 3)]
    assert found == [2, 3] and not list(traces.iterdir())


@pytest.mark.parametrize("length", [0, 20, 200])
def test_a_damaged_trace_is_replaced(traces, length):
    call(2, (1.0, 2.0))
    (path,) = traces.iterdir()
    path.write_bytes(path.read_bytes()[:length])
    assert [call(2, (1.0, 2.0))["sum"] for _ in range(2)] == [6, 6]
    assert TRACED == [2, 2]


def test_a_corrupt_trace_is_replaced(traces):
    call(2, (1.0, 2.0))
    (path,) = traces.iterdir()
    path.write_bytes(path.read_bytes()[:-20] + bytes(20))
    assert [call(2, (1.0, 2.0))["sum"] for _ in range(2)] == [6, 6]
    assert TRACED == [2, 2]


CACHED_PROGRAM = """
import sys
from pathlib import Path
import jax
from jaxjm.execution.cache import keep_kernels_in

keep_kernels_in(Path(sys.argv[1]))
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))

def run_functions():
    jax.clear_caches()
    events.clear()
    results = [jax.jit(lambda x: factor * x)(2).item() for factor in (2, 3, 4, 5)]
    print(*results, events.count("/jax/compilation_cache/cache_hits"))

run_functions()
empty, truncated, corrupt, _ = Path(sys.argv[1]).glob("compiled-*/*")
empty.write_bytes(b"")
truncated.write_bytes(truncated.read_bytes()[:100])
corrupt.write_bytes(corrupt.read_bytes()[::-1])
run_functions()
run_functions()
"""


def test_unreadable_executables_are_replaced_without_a_warning(tmp_path):
    """Each line has four results, and the number of cache hits."""
    command = [sys.executable, "-c", CACHED_PROGRAM, tmp_path / "cache"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert process.stdout.splitlines() == ["4 6 8 10 0", "4 6 8 10 1", "4 6 8 10 4"]
    assert "cache" not in process.stderr.lower()


def test_every_model_has_a_key_of_its_own():
    models = [x.model.with_parameters(x.parameters, data=x.at_risk(60)) for x in CASES.values()]
    structures = [jax.tree.structure(x.kernel_model) for x in models]
    keys = [cache._digest(x) for x in structures]
    assert len(set(keys)) == len(set(structures)) > len(CASES) / 2


def test_only_the_oldest_kernels_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 250)
    folders = [f"traced-{'a' * 32}", f"compiled-{'b' * 32}", "traced-by-hand", "."]
    for age, folder in enumerate(folders * 2):
        (tmp_path / folder).mkdir(exist_ok=True)
        (path := tmp_path / folder / f"file{age}").write_bytes(b"0" * 100)
        os.utime(path, (1000 - age,) * 2)
    cache._prune(tmp_path)
    assert sorted(int(x.name[-1]) for x in tmp_path.rglob("file*")) == [0, 1, 2, 3, 6, 7]


def run(folder, *arguments):
    environment = os.environ | {"JAXJM_CACHE": str(folder)}
    command = [sys.executable, "-m", "jaxjm", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_a_second_run_compiles_nothing_and_uses_the_new_parameters(tmp_path, tables):
    paths = [tmp_path / name for name in ("model.json", "visits.csv", "patients.csv")]
    for table, path in zip(tables, paths[1:], strict=True):
        table.to_csv(path, index=False)
    kept = []
    for scenario in cohorts.SCENARIOS.values():
        (known := cohorts.predictor(scenario)).save(paths[0])
        done = run(tmp_path / "cache", "predict", *paths, "--landmark", 5, "--horizons", "1,3,5")
        expected = known.predict(*tables, landmark=5, horizons=[1, 3, 5])
        found = pd.read_csv(io.StringIO(done.stdout))
        np.testing.assert_allclose(found.risk, expected.risk, atol=1e-12)
        kept.append({x: x.stat().st_mtime_ns for x in tmp_path.glob("cache/*/*")})
    assert kept[0].items() <= kept[1].items()
    assert all(x.parent.name.startswith("traced") for x in kept[1].keys() - kept[0])  # finer grids
    assert {x.parent.name.split("-")[0] for x in kept[0]} == {"traced", "compiled"}


@pytest.mark.skipif(os.name != "posix", reason="it sets POSIX permissions")
def test_a_folder_that_others_can_write_to_is_not_used(tmp_path):
    tmp_path.chmod(0o777)
    assert "others can write" in run(tmp_path, "--help").stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_enabled", [True, False])
def test_importing_leaves_the_collector_as_it_was(is_enabled):
    gc.enable() if is_enabled else gc.disable()
    try:
        with pytest.raises(ImportError), without_collecting():
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == is_enabled and not gc.get_freeze_count()
    finally:
        gc.enable()
