import gzip
import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import typer.core
from numpy.testing import assert_allclose, assert_array_equal
from typer.testing import CliRunner

import jaxjm as jm
from jaxjm.cli import app, process
from jaxjm.scoring.request import Request
from tests.brute_force import one_marker, powers, weibull
from tests.helpers import CALL, build

VISITS = "id,t,y\n007,0,1.5\n007,2.25,1.75\n7,0.5,-0.25\n7,1,\n7,6,2\n"
PATIENTS = "id,arm,age,T,dead\n007,a,61.5,9,0\n7,b,48,8.5,1\n8,b,50,2,1\n"
COMMAND = "predict model.json visits.csv patients.csv --landmark 5 --horizons 1,3,5"


@pytest.fixture
def predictor(tmp_path, monkeypatch):
    """Also puts its file and the two clean tables in the working folder."""
    monkeypatch.chdir(tmp_path)
    gamma = {"arm[T.b]": 0.5, "age": 0.01, "value(y)": 1}
    predictor = build(
        event="arm + age + value(y)", gamma=gamma, data=frames(), event_time="T", status="dead"
    )
    predictor.save("model.json")
    Path("visits.csv").write_text(VISITS)
    Path("patients.csv").write_text(PATIENTS)
    return predictor


def frames():
    return [read(text) for text in (VISITS, PATIENTS)]


def read(text):
    exact = {"risk": lambda cell: float(cell or "nan")}
    return pd.read_csv(io.StringIO(text), dtype={"id": str}, converters=exact)


def run(command=COMMAND):
    return CliRunner().invoke(app, command, catch_exceptions=False)


@pytest.mark.slow
def test_pbc_risks_match_brute_force(pbc, pbc_files, tmp_path):
    # The maximum-likelihood fit of this model to these data.
    beta, sigma = [0.4925993, 0.1847036], 0.3472856
    covariance = [[1.003525, 0.07662622], [0.07662622, 0.03218976]]
    intercept, shape, drug, age, alpha = (
        -7.995435,
        np.exp(0.1111716),
        -0.037101,
        0.06323036,
        1.355667,
    )
    model = jm.JointModel(
        markers={"bili": jm.Marker("log(serBilir) ~ year", random="1 + year")},
        events={
            "death": jm.Event(
                "C(drug, levels=['placebo', 'D-penicil']) + age + value(bili)",
                baseline=jm.Weibull(),
            )
        },
        time="year",
        event_time="years",
        status="status2",
    )
    death = {
        "coefficients": {"drug[T.D-penicil]": drug, "age": age, "value(bili)": alpha},
        "baseline": {"intercept": intercept, "shape": shape},
    }
    bili = {"coefficients": {"Intercept": beta[0], "year": beta[1]}, "sigma": sigma}
    parameters = {
        "markers": {"bili": bili},
        "random_effects": {"covariance": covariance},
        "events": {"death": death},
    }
    model.with_parameters(parameters).save(tmp_path / "pbc.json")
    arguments = [
        "predict",
        tmp_path / "pbc.json",
        *pbc_files,
        "--landmark",
        "5",
        "--horizons",
        "1,3,5",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "jaxjm", *arguments], capture_output=True, text=True, check=True
    )
    scored, (visits, patients) = read(done.stdout).risk.to_numpy().reshape(312, 3), pbc
    at_risk = patients.years > 5
    truth = one_marker(
        visits.assign(t=visits.year, y=np.log(visits.serBilir)),
        patients[at_risk],
        lambda t, p: beta[0] + beta[1] * t,
        powers(0, 1),
        sigma,
        covariance,
        alpha,
        lambda t, p: weibull(intercept + age * p.age + drug * (p.drug == "D-penicil"), shape)(t),
        **CALL,
        grid=101,
    )
    assert_allclose(scored[at_risk], truth, rtol=0, atol=1e-4)
    assert np.isnan(scored[~at_risk]).all()
    assert "flagged event_by_landmark" in done.stderr


def test_output_has_the_python_calls_risks_at_full_precision(predictor):
    expected, printed = predictor.predict(*frames(), **CALL), run()
    assert_array_equal(read(printed.stdout).risk, expected.risk)
    assert read(printed.stdout).id.tolist() == expected.id.tolist()
    assert not run(f"{COMMAND} -o out.csv").stdout
    assert Path("out.csv").read_text() == printed.stdout
    run(f"{COMMAND} -o out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), expected)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--landmark last_visit --times 7", {"landmark": "last_visit", "times": 7}),
        ("--landmark age --horizons 1 --horizons 2", {"landmark": "age", "horizons": [1, 2]}),
        ("--landmark 5 --horizons 1,3,5 --tolerance 1e-8", CALL | {"tolerance": 1e-8}),
        (
            "--landmark 5 --horizons 1,3,5 --method gauss-hermite --nodes 3",
            CALL | {"method": jm.GaussHermite(3)},
        ),
        (
            "--landmark 5 --horizons 1,3,5 --method monte-carlo --seed 3",
            CALL | {"method": jm.MonteCarlo(seed=3)},
        ),
    ],
)
def test_options_reach_predict(predictor, flags, options):
    printed = run(f"predict model.json visits.csv patients.csv {flags}").stdout
    assert_array_equal(read(printed).risk, predictor.predict(*frames(), **options).risk)


def quoted(text):
    return re.sub(r"[^,\n]+", r'"\g<0>"', text)


FORMS = {
    "semicolons and decimal commas": lambda text: text.replace(",", ";").replace(".", ","),
    "typeset minus": lambda text: text.replace("-", "\N{MINUS SIGN}"),
    "mixed line endings": lambda text: text.replace("\n", "\r\n", 2),
    "titles and doubled returns": lambda text: f"A\nB\n{text}".replace("\n", "\r\r\n"),
    "inches in a note": lambda text: text.replace("\n", ',5" wide\n'),
    "tabs": lambda text: text.replace(",", "\t"),
    "byte-order mark and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "quotes": quoted,
    "spaces": lambda text: text.replace(",", " , "),
    "title and blank rows": lambda text: (
        "Export, 2020\n\n" + text.replace("\n", "\n\n,,\n", 2) + " \n"
    ),
    "letter case": lambda text: text.replace("id,", "ID,").replace("age", "Age"),
    "NA": lambda text: text.replace(",\n", ",NA\n"),
    "junk after the landmark": lambda text: text.replace("7,6,2", "7,6,haemolysed"),
    "notes over two lines": lambda text: text.replace("\n", ',"one,\ntwo"\n'),
    "row names": lambda text: re.sub(r"(?m)^(?=.)", '"",', text),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them(predictor, form):
    expected = run().stdout
    Path("visits.csv").write_bytes(FORMS[form](VISITS).encode())
    Path("patients.csv").write_bytes(FORMS[form](PATIENTS).encode())
    assert run().stdout == expected != ""


def test_parquet_gzip_and_a_single_file(predictor):
    expected, (visits, patients) = run().stdout, frames()
    visits.to_parquet("visits.parquet")
    Path("patients.csv.gz").write_bytes(gzip.compress(PATIENTS.encode()))
    assert (
        run(COMMAND.replace("visits.csv", "visits.parquet").replace(".csv", ".csv.gz")).stdout
        == expected
    )
    patients.merge(visits, how="left").to_csv("visits.csv", index=False)  # has both t and T
    assert run(COMMAND.replace("patients.csv", "")).stdout == expected


@pytest.mark.parametrize(
    ("visits", "flags", "message"),
    [
        ("id;t;y\n7;1.000;2,5\n", "", "decimal mark or a thousands mark"),
        ("id\tt\ty\n7\t1\t2,500\n", "", "decimal mark or a thousands mark"),
        ('id,t,y\n7,1.5,"2,5"\n', "", "'2,5' in 'visits.csv' or '1.5' in"),
        ("id,t,y\n7,0,1\n,,,7,1,2\n", "", "same number of cells"),
        ('"id","t","y"\n"7","1","3.2', "", "quotation mark.*cut short"),
        ('a, "b\nid,t,y\n7,0,1\n', "", "quotation mark"),
        ('id,t,y\n7,1,"2,500"\n', "", "thousands mark.*--decimal"),
        ("id,t,y\n7,1,2,5\n", "", "same number of cells"),
        ("id,t,y,y\n7,1,2,3\n", "", "2 columns that could be 'y'"),
        ("patient,t,y\n7,1,2\n", "", "no header that names the id column 'id'"),
        ("id,t,yy\n7,1,2\n", "", "no column 'y'.*'yy'"),
        ("", "", "no header"),
        ('id,t,y,note\n7,0,1,"5 ft\n7,1,9,x\n8,0,1,y\n', "", "quotation mark.*2 line"),
        ('id\tt\ty\tnote\n7\t0\t1\t"\n7\t1\t9\t"\n', "", "quotation mark.*1 line"),
        ("id,t,y\nNA,1,2\n", "", "'visits.csv', the column 'id' is missing"),
        (VISITS, "-o visits.csv", "is one of the inputs"),
        (VISITS, "-o out.xlsx", "must end in .csv or .parquet"),
        (VISITS, "-o no/out.csv", "does not exist"),
        (VISITS, "--seed 1", "--seed does not apply"),
        (VISITS, "--horizons one", "must be numbers"),
    ],
)
def test_errors_are_one_line_and_lose_nothing(predictor, visits, flags, message):
    Path("visits.csv").write_text(visits)
    result = run(f"{COMMAND} {flags}")
    assert (result.exit_code, result.stdout) == (1, "")
    assert re.fullmatch(f"Error: .*{message}.*\n", result.stderr)
    assert Path("visits.csv").read_text() == visits


def test_ids_stay_text_in_a_spreadsheet(predictor):
    ids = ["=1+1", "-7", 'a,"b"']
    Path("visits.csv").write_text("id,t,y\n")
    frames()[1].assign(id=ids).to_csv("patients.csv", index=False)
    result = run()
    assert read(result.stdout).id.unique().tolist() == ["'=1+1", "-7", 'a,"b"']
    assert "spreadsheet formulas" in result.stderr
    run(f"{COMMAND} -o out.parquet")
    assert pd.read_parquet("out.parquet").id.unique().tolist() == ids


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict", "Missing argument"),
        ("predict model.json visits.csv --horizons 1", "Missing option"),
        ("predict absent.json visits.csv --landmark 5 --horizons 1", "Invalid value"),
        (f"{COMMAND} --unknown", "No such option"),
    ],
)
def test_a_usage_error_has_a_message_and_status_2(predictor, command, message):
    result = run(command)
    assert result.exit_code == 2 and message in result.stderr


def test_help_is_printed_without_an_error():
    for command in (
        "",
        "--help",
        *(f"{x.callback.__name__} --help" for x in app.registered_commands),
    ):
        result = run(command)
        assert "Usage" in result.stdout and "Error" not in result.stderr


def test_a_pattern_is_not_expanded_on_windows(predictor, monkeypatch, capsys):
    expected = run().stdout
    header, *rows = VISITS.splitlines(keepends=True)
    Path("visits-1.csv").write_text("".join([header, *rows[:2]]))
    Path("visits-2.csv").write_text("".join([header, *rows[2:]]))
    monkeypatch.setattr(typer.core, "os", SimpleNamespace(**vars(os) | {"name": "nt"}))
    monkeypatch.setattr(process, "gc", Mock())
    monkeypatch.setattr(sys, "argv", ["jaxjm", *COMMAND.replace("visits", "visits-*").split()])
    with pytest.raises(SystemExit) as exit_info:
        process.main()
    assert (exit_info.value.code, capsys.readouterr().out) == (0, expected)


@pytest.mark.skipif(os.name != "posix", reason="it sends POSIX signals")
@pytest.mark.parametrize("name", ["SIGHUP", "SIGQUIT", "SIGTERM"])
@pytest.mark.parametrize("is_ignored", [False, True])
def test_a_signal_ends_a_command_unless_it_is_ignored(predictor, monkeypatch, name, is_ignored):
    """`nohup` starts a command with SIGHUP ignored."""
    signal_number, compute_risks = signal.Signals[name], Request.compute_risks

    def signal_and_compute(*arguments):
        assert signal.getsignal(signal_number) != signal.SIG_DFL  # which would kill pytest
        signal.raise_signal(signal_number)
        return compute_risks(*arguments)

    monkeypatch.setattr(Request, "compute_risks", signal_and_compute)
    disposition = signal.SIG_IGN if is_ignored else signal.SIG_DFL
    original_handler = signal.signal(signal_number, disposition)
    try:
        assert run(f"{COMMAND} -o out.csv").exit_code == (0 if is_ignored else 128 + signal_number)
        assert signal.getsignal(signal_number) == disposition
    finally:
        signal.signal(signal_number, original_handler)
    assert Path("out.csv").exists() == is_ignored


@pytest.mark.slow
def test_demo_simulates_fits_and_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("jaxjm-demo.png").write_text("kept")
    printed = run("demo --patients 1500").stdout
    assert Path("jaxjm-demo.png").read_text() == "kept"
    assert Path("jaxjm-demo-2.png").read_bytes().startswith(b"\x89PNG")
    estimate, error = re.search(r"value\(marker\) +(\S+) +(\S+)", printed).groups()
    assert abs(float(estimate) - 1.25) < 4 * float(error) < 0.3
    assert len(re.findall(r"(?m) [135]\.0 0\.\d{4} ", printed)) == 12
    assert re.search(r"Scored [\d,]+ patients a second", printed)
