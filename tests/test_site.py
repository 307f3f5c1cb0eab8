"""The manual builds as a site that covers the API and the commands, and stands alone."""

import html
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import jaxjm as jm
from jaxjm.cli import app

ROOT = Path(__file__).parents[1]


def build(source, site):
    command = [sys.executable, "-m", "sphinx", "--quiet", "--fail-on-warning", "--no-color"]
    command += ["--conf-dir", ROOT / "docs", source, site]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def public_names():
    for module in (jm, jm.plots, jm.kernels):
        for name in module.__all__:
            x = getattr(module, name)
            if not inspect.ismodule(x):
                yield f"{jm.__name__ if x is getattr(jm, name, None) else module.__name__}.{name}"
    for name in ("JointModel", "Predictor", "Fit", "Posterior", "Validation", "Benchmark"):
        own = getattr(jm, name)
        told_elsewhere = dir(own.__base__ if own is jm.JointModel else jm.Predictor)
        told_elsewhere *= name in ("JointModel", "Fit", "Posterior")
        for member, x in inspect.getmembers(own):
            if not member.startswith("_") and member not in told_elsewhere and x is not None:
                yield f"jaxjm.{name}.{member}"


def test_the_site(tmp_path):
    built = build(ROOT, tmp_path)
    assert built.returncode == 0, built.stderr

    anchors = re.findall(r'id="(jaxjm\.[\w.]+)"', (tmp_path / "docs/api.html").read_text("utf-8"))
    assert set(public_names()) - set(anchors) == set()

    sections = (tmp_path / "docs/commands.html").read_text("utf-8").split('<section id="jaxjm-')
    told = {x.split('"')[0]: html.unescape(re.sub("<.*?>", "", x)) for x in sections[1:]}
    assert list(told) == [command.callback.__name__ for command in app.registered_commands]
    for name, text in told.items():
        helped = CliRunner().invoke(app, [name, "--help"], env={"COLUMNS": "300"}).output
        options = set(re.findall(r"--[a-z-]+", helped))
        assert options - set(re.findall(r"--[a-z-]+", text)) == {"--help"}

    assert (tmp_path / "index.html").read_bytes() == (tmp_path / "README.html").read_bytes()
    remote = r"""(\bsrc=|<link[^>]*href=|url\(|@import\s*)["']?(https?:)?//"""
    files = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.css")]
    assert [x.name for x in files if re.search(remote, x.read_text("utf-8"))] == []


@pytest.mark.slow
def test_a_broken_page_fails_the_build(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/unlisted.md").write_text("# Unlisted\n")
    (tmp_path / "README.md").write_text(
        "# Home\n\n[a](lost.md) [b](docs/unlisted.md#nowhere) ![c](blank.png) {py:func}`absent`\n"
    )
    built = build(tmp_path, tmp_path / "site")
    assert built.returncode != 0
    for fault in ("lost", "nowhere", "blank.png", "absent", "isn't included in any toctree"):
        assert fault in built.stderr
