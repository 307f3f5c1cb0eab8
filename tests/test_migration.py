"""A file of format 1 to 3 keeps its meaning, though its formula is now an error."""

import json
import random
from contextlib import suppress

import formulaic
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxjm as jm
from jaxjm.design import migration
from jaxjm.design.formulas import parse
from jaxjm.design.migration import migrate_formula
from tests.helpers import CALL, SAVED

MICRO, MU = "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"


def load_edited(path, replacements, tmp_path):
    text = path.read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "edited.json").write_text(text, encoding="utf-8")
    return jm.load(tmp_path / "edited.json")


def test_a_file_with_merged_terms_gives_the_risks_that_it_gave(tmp_path):
    """The release that wrote the file computed the expected risks."""
    visits = pd.DataFrame(
        {"id": [1, 1, 2, 2, 3], "t": [0, 2, 0, 4, 1], "y": [0.5, 1, -0.2, 0.1, 2]}
    )
    patients = pd.DataFrame({"id": [1, 2, 3], "TRUE": [0, 1, 1], f"{MU}g": [40, 55, 70]})
    expected = [
        0.102141,
        0.308706,
        0.477964,
        0.057403,
        0.176558,
        0.293247,
        0.31185,
        0.62178,
        0.748908,
    ]
    predictor = jm.load(SAVED / "version_3_merged_terms.json")
    predictor.save(tmp_path / "again.json")
    for model in (predictor, jm.load(tmp_path / "again.json")):
        assert_allclose(model.predict(visits, patients, **CALL).risk, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["version_1", "version_2", "version_3/fit", "version_3/posterior"])
def test_a_dropped_term_changes_nothing_else(name, tmp_path):
    expected = jm.load(path := SAVED / f"{name}.json")
    stored_model = json.loads(path.read_text())["model"]
    event_formula = stored_model["events"]["death"]["formula"]
    assert expected.model.events["death"].formula == event_formula
    edits = {f'"{event_formula}"': f'"{event_formula} + value(y)**2 - absent"'}
    actual = load_edited(path, edits, tmp_path)
    assert {**json.loads(actual.to_json()), "model": None} == {
        **json.loads(expected.to_json()),
        "model": None,
    }


def test_a_current_file_is_not_migrated(standard, tmp_path):
    standard.save(tmp_path / "model.json")
    with pytest.raises(jm.ModelError, match=r"write I\(t\*\*2\)"):
        load_edited(tmp_path / "model.json", {"y ~ t +": "y ~ t + t**2 +"}, tmp_path)


def test_a_renamed_factor_keeps_its_transform_state(tmp_path):
    old_factor, new_factor = "bs(t, degree=2, degree=1)", "bs(t, degree=1)"
    actual = load_edited(SAVED / "version_1.json", {new_factor: old_factor}, tmp_path)
    expected = jm.load(SAVED / "version_1.json")
    assert actual.parameters == expected.parameters
    assert actual.design.learnt == expected.design.learnt


def test_groups_read_the_column_that_they_read(tmp_path):
    saved = json.loads((SAVED / "version_1.json").read_text())
    saved["model"]["random_effects"]["mean_by"] = f"{MICRO}g"
    saved["learnt"]["levels"][f"C({MICRO}g)"] = ["low", "high"]
    saved["parameters"]["random_effects"]["means"] = {"high": [1, 0]}
    (tmp_path / "model.json").write_text(json.dumps(saved))
    design = jm.load(tmp_path / "model.json").design
    assert design.mean_groups.labels == ("low", "high")
    assert f"{MU}g" in [source.name for source in design.covariate_sources]


@pytest.mark.parametrize(
    ("old_text", "expected"),
    [
        ("y ~ year + year**2", "y ~ year"),
        ("y**2 ~ 1/year - 5", "y ~ year"),
        ("y ~ (0 + a) + (b - 1):c", "y ~ a + b:c"),
        ("y ~ a:a - 1", "y ~ 0 + a"),
        ("~ -a", "1"),
        ("0 - a", "0"),
        (f"log({MICRO}g) + {MICRO}g", f"log({MU}g) + {MICRO}g"),
        ("I(`a` + a)", "I(`a` + `a`)"),
        ("`a\\`b`", "`a\\``b`"),
        ("poly(a, 2, raw='FALSE')", "poly(a, degree=2, raw=True)"),
        ("ns(a, knots=0)", "ns(a, knots=[])"),
        ("y ~ a + Intercept", "y ~ 0 + Intercept + a + Intercept"),
        ("y~(a+b)**2 + log( `c d` )", "y~(a+b)**2 + log( `c d` )"),
        ("y ~ a | b", "y ~ a | b"),
    ],
)
def test_a_formula_is_rewritten_to_what_it_meant(old_text, expected):
    assert migrate_formula(old_text).text == expected


def test_an_expansion_past_the_length_limit_is_not_written_out():
    square = f"({' + '.join(f'x{k}' for k in range(60))})**2"
    text = migrate_formula(f"y ~ {square} + z**2").text
    assert parse(text).terms == parse(f"y ~ {square} + z").terms


def generate_terms(rng, depth):
    if not depth or rng.random() < 0.2:
        return rng.choice(["a", "b", "c", "a", "b", "log(a)", "`d e`", "{a + b}", "1", "0", "5"])
    symbol = rng.choice(["+", "+", "+", "-", "*", ":", "/", "%in%", "**"])
    right = rng.choice("123") if symbol == "**" else generate_terms(rng, depth - 1)
    return rng.choice(["{}", "({})"]).format(f"{generate_terms(rng, depth - 1)} {symbol} {right}")


@pytest.mark.parametrize("is_expanded", [True, False])
def test_random_formulas_keep_the_terms_that_formulaic_gives(monkeypatch, is_expanded):
    if not is_expanded:
        monkeypatch.setattr(migration, "MAX_LENGTH", 0)
    rng, rewritten_count = random.Random(0), 0
    for _ in range(300):
        text, old_terms = f"y ~ z + {generate_terms(rng, 3)}", None
        with suppress(Exception):  # formulaic refuses some
            terms = formulaic.Formula(text).rhs
            old_terms = [[x.expr for x in term.factors if x.expr != "1"] for term in terms]
        if old_terms is None or any(x.isdecimal() for term in old_terms for x in term):
            continue
        new_text = migrate_formula(text).text
        rewritten_count += new_text != text
        assert [[x for x, _ in term] for term in parse(new_text).terms] == old_terms, text
    assert rewritten_count > 50
