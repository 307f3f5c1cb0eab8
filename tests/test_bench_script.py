"""The runner behind `scripts/bench`, and its harness. `scripts/bench --quick` runs the sections."""

import sys
from importlib import import_module

import pytest

from benchmarks import runner, workloads
from benchmarks.harness import machine, markdown, processes, timing
from benchmarks.harness.settings import Settings


def test_every_section_is_listed_and_imports(capsys):
    assert runner.main(["--list"]) == 0
    printed = capsys.readouterr().out
    for name in runner.SECTIONS:
        assert f"| {name} |" in printed
        assert callable(import_module(f"benchmarks.{name}").run)


@pytest.mark.parametrize("arguments", [["scorign"], ["rules", "--plot", "no/such/folder.png"]])
def test_a_mistake_is_refused_before_any_work(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        runner.main(arguments)
    assert "there is no" in capsys.readouterr().err


def test_a_failure_is_named_and_the_rest_go_on(monkeypatch, capfd):
    monkeypatch.setattr(runner, "prepare", lambda: None)
    monkeypatch.setattr(runner, "machine", lambda: "A machine.")
    monkeypatch.setitem(runner.GROUPS, "speed", ["absent", "largest"])
    assert runner.main(["speed", "--quick"]) == 1
    printed, errors = capfd.readouterr()
    assert printed.startswith("A machine.") and "benchmarks.absent" in errors
    assert "`largest` took" in printed and "These failed: absent." in printed


def test_a_failing_program_is_quoted():
    with pytest.raises(RuntimeError, match="exited with 1:\nno luck"):
        processes.output_of(sys.executable, "-c", "raise SystemExit('no luck')")


def test_no_peer_is_needed(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(machine, "jmstate_python", lambda *_: "")
    assert machine.peer_versions.__wrapped__() == {}


def test_a_quick_run_names_what_it_leaves_out(capsys):
    cases = {"a": 1, "b": 2, "c": 3}
    assert Settings().cases(cases, quick=["a"]) == cases
    assert Settings(only=("b",)).cases(cases, quick=["a"]) == {"b": 2}
    assert Settings(quick=True).cases(cases, quick=["a"]) == {"a": 1}
    assert capsys.readouterr().out == "Left out by --quick: b; c.\n\n"


def test_sizes_stop_within_the_budget(monkeypatch):
    monkeypatch.setattr(timing, "later", lambda n: 0.5 + n / 10_000)
    assert max(timing.by_size(lambda n: n, workloads.SIZES, budget=6)) == 10_000


def test_tables_are_markdown(capsys):
    first = {"Rate": markdown.number(1_912_345), "Time": markdown.duration(0.00234)}
    markdown.table("Some\n    figures.", [first, {"Time": markdown.duration(9.96)}])
    lines = ["| Rate | Time |", "|---|---|", "| 1,910,000 | 2.3 ms |", "|  | 10 s |"]
    assert capsys.readouterr().out.splitlines() == ["Some figures.", "", *lines, ""]


@pytest.mark.parametrize("n", [1, 40, 95])
def test_a_resized_cohort_has_whole_and_distinct_patients(tables, n):
    visits, patients = workloads.resized(tables, n)
    assert patients.id.nunique() == patients.age.nunique() == len(patients) == n
    assert set(visits.id) == set(patients.id)
