"""jaxjm inside other programs: signals, forks and threads."""

import json
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import threadpool_info, threadpool_limits

from benchmarks import cohorts
from jaxjm.execution import forking, threads
from jaxjm.files.database import connect
from jaxjm.files.spill import N_BUCKETS, Spill
from tests.helpers import CALL, slow

TIMEOUT_SECONDS = 600

requires_posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork or POSIX signals")

# Scores in partitions, and sends itself a signal when part of the output has been written.
INTERRUPTED_PROGRAM = """
import os, resource, signal, sys
import jaxjm as jm
from jaxjm.files import parts, writing

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
signal_number = signal.Signals[sys.argv[1]]
if signal_number != signal.SIGKILL:
    signal.signal(signal_number, signal.SIG_DFL)  # the tests may run under nohup
parts.PART_SIZE, parts.BLOCK_ROWS = 2000, 300
format_block, blocks = writing._formatted, []

def format_or_kill(table, separator):
    blocks.append(table)
    if len(blocks) == 4:
        os.kill(os.getpid(), signal_number)
    return format_block(table, separator)

writing._formatted = format_or_kill
fit = jm.load("fit.json")
fit.predict("visits.csv", "patients.csv", landmark=5, horizons=[1, 3, 5], output="risks.csv")
"""


@pytest.fixture
def input_directory(tmp_path, trial, fitted):
    fitted.save(tmp_path / "fit.json")
    trial[0].to_csv(tmp_path / "visits.csv", index=False)
    trial[1].to_csv(tmp_path / "patients.csv", index=False)
    return tmp_path


@requires_posix
@pytest.mark.parametrize("name", ["SIGHUP", slow("SIGTERM"), slow("SIGQUIT"), slow("SIGKILL")])
def test_a_killed_program_leaves_no_temporary_file(input_directory, name):
    (temporary_directory := input_directory / "temporary").mkdir()
    (input_directory / "risks.csv").write_text("earlier")
    expected_paths = set(input_directory.rglob("*"))
    process = subprocess.run(
        [sys.executable, "-c", INTERRUPTED_PROGRAM, name],
        cwd=input_directory,
        env=os.environ | {"TMPDIR": str(temporary_directory)},
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == -signal.Signals[name]  # so jaxjm installed no handler
    assert set(input_directory.rglob("*")) == expected_paths
    assert (input_directory / "risks.csv").read_text() == "earlier"


def test_duckdb_has_no_spill_directory():
    database = connect()
    assert database.sql("SELECT current_setting('temp_directory')").fetchall() == [("",)]


@pytest.mark.parametrize("seed", range(3))
def test_a_spill_returns_the_rows_of_any_bucket_range(seed):
    generator = np.random.default_rng(seed)
    buckets = generator.integers(N_BUCKETS, size=500)
    table = pa.table({"row": np.arange(500), "id": [f"p{x}" for x in buckets]})
    offsets = [0, 0, *np.sort(generator.integers(500, size=5)), 500]
    with closing(Spill()) as spill:
        for start, stop in pairwise(offsets):
            spill.add(table[start:stop], buckets[start:stop])
        first, last = np.sort(generator.integers(N_BUCKETS, size=2))
        rows = spill.read(range(first, last))
    expected = table.filter((first <= buckets) & (buckets < last))
    assert rows.sort_by("id").equals(expected.sort_by("id"))  # a stable sort


@requires_posix
def test_a_forked_child_works_or_raises_with_a_hint(input_directory, trial, fitted):
    command = [sys.executable, Path(__file__).with_name("fork_scenario.py"), input_directory]
    outcomes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert_allclose(outcomes["risks"], fitted.predict(*trial, **CALL).risk, rtol=0, atol=1e-12)
    error = outcomes["calls"]["predict"]
    assert error.startswith("RuntimeError") and "get_context('spawn')" in error
    assert outcomes["grandchild"] == error
    assert outcomes["calls"]["load"] == "completed"
    assert not {k: x for k, x in outcomes["calls"].items() if x not in (error, "completed")}


def test_a_log_likelihood_from_the_parent_fails_at_once(trial, fitted, monkeypatch):
    log_likelihood = cohorts.model().log_likelihood(*trial)
    monkeypatch.setattr(forking, "_has_inherited_backend", True)
    with pytest.raises(RuntimeError, match="forked after JAX had started"):
        log_likelihood(fitted.parameters)
    with pytest.raises(RuntimeError, match="forked after JAX had started"):
        log_likelihood.constrain(log_likelihood.start)


def get_blas_thread_counts():
    return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}


def test_overlapping_calls_restore_the_blas_thread_count():
    """The first call to start also finishes first, so the two are not nested."""
    started, released = ([threading.Event() for _ in range(2)] for _ in range(2))

    def wait_for_release(index):
        started[index].set()
        assert released[index].wait(TIMEOUT_SECONDS)

    def run_call(index):
        return list(threads.map_in_threads(wait_for_release, [index, index]))

    if not get_blas_thread_counts():
        pytest.skip("threadpoolctl cannot control this BLAS")
    threads._native_pools.cache_clear()  # more libraries may have been loaded since
    # In its own thread, since threadpoolctl lets only one live thread set OpenBLAS's limit.
    with ThreadPoolExecutor(1) as pool:
        original_limits = pool.submit(threadpool_limits, 2, "blas").result()
    try:
        with ThreadPoolExecutor(2) as pool:
            futures = []
            for index in range(2):
                futures.append(pool.submit(run_call, index))
                assert started[index].wait(TIMEOUT_SECONDS)
            counts_during_calls = get_blas_thread_counts()
            for event, future in zip(released, futures, strict=True):
                event.set()
                future.result()
        assert (counts_during_calls, get_blas_thread_counts()) == ({1}, {2})
    finally:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(original_limits.restore_original_limits).result()
