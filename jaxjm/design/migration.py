"""Rewrites the formulas of model formats 1 to 3 so that they keep their meaning.

In those formats, a term such as `year**2` was dropped or merged, and Python normalised the Unicode
of names. A formula whose meaning is unchanged keeps its text.
"""

import ast
import keyword
import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import msgspec

from jaxjm.design.factors import bind_options, grouping_factor
from jaxjm.design.formulas import INTERCEPT, Formula, parse
from jaxjm.design.limits import MAX_LENGTH, check_length, describe_formula
from jaxjm.design.operator_checks import POWERS, find_lost_term
from jaxjm.design.parsing import Term, expand_formula
from jaxjm.design.syntax import (
    NUMBER,
    R_CONSTANTS,
    TOKEN,
    WORD,
    format_factor,
    parse_expression,
    quote_name,
)
from jaxjm.design.transforms import BOOLEAN_OPTIONS, TRANSFORMS
from jaxjm.errors import ModelError
from jaxjm.execution.cache import kept
from jaxjm.specification.markers import Ordinal
from jaxjm.tables.columns import Label

Saved = TypeVar("Saved", bound=msgspec.Struct)


class MigratedFormula(NamedTuple):
    """`renamed_factors` has the new text of each factor whose old text is now an error."""

    text: str
    renamed_factors: dict[str, str]


def migrate_formulas(saved: Saved) -> Saved:
    """Return a `SavedModel` of format 1 to 3 with formulas that mean what they meant."""
    fields = msgspec.structs.asdict(saved)
    model, learnt, renamed_factors = fields["model"], fields["learnt"], {}
    levels = dict(learnt.levels)

    def migrate_struct(struct: Any) -> Any:
        changes = {}
        for field in filter(struct.__struct_fields__.__contains__, ("formula", "random")):
            is_marker = hasattr(struct, "family")
            has_intercept = is_marker and (field == "random" or type(struct.family) is not Ordinal)
            arguments = getattr(struct, field), has_intercept, INTERCEPT in levels
            changes[field], renamed = kept(
                migrate_formula, *arguments
            )  # spares importing formulaic
            renamed_factors.update(renamed)
        for field in ("strata", "covariance_by", "mean_by"):
            if (text := getattr(struct, field, None)) is not None:
                changes[field] = _migrate_grouping(text, levels)
        return msgspec.structs.replace(struct, **changes)

    def rename_factors(name: str) -> str:
        for old, new in renamed_factors.items():
            name = name.replace(old, new)
        return name

    def rename_keys(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {rename_factors(key): rename_keys(item) for key, item in value.items()}

    sections = {
        section: {name: migrate_struct(x) for name, x in getattr(model, section).items()}
        for section in ("markers", "events", "recurrent")
    }
    effects = migrate_struct(model.random_effects)
    fields["model"] = msgspec.structs.replace(model, random_effects=effects, **sections)
    levels |= {new: levels[old] for old, new in renamed_factors.items() if old in levels}
    fields["learnt"] = msgspec.structs.replace(learnt, levels=levels)
    if renamed_factors:
        fields["learnt"].transforms = {
            scope: {_migrate_factor(call): values for call, values in calls.items()}
            for scope, calls in learnt.transforms.items()
        }
        fields["parameters"] = rename_keys(fields["parameters"])
        if estimation := fields["estimation"]:
            names = [rename_factors(name) for name in estimation.undetermined]
            fields["estimation"] = msgspec.structs.replace(estimation, undetermined=names)
    return type(saved)(**fields)


def migrate_formula(
    text: str, has_intercept: bool = True, is_intercept_categorical: bool = False
) -> MigratedFormula:
    """Return a formula with the terms that `text` had. One that was invalid is returned as it is.

    `has_intercept` is false where a baseline or thresholds replace the intercept, and
    `is_intercept_categorical` says that the model has levels for a column named `Intercept`.
    """
    recorder, subject = _TextRecorder(), describe_formula(text)
    try:
        check_length(text)
        left_text, right_text = _split_sides(text)
        left = expand_formula(left_text, subject, lambda symbol, operands, terms: terms)
        right = expand_formula(right_text, subject, recorder.record_operator)
    except ModelError:
        return MigratedFormula(text, {})
    response, terms = tuple(filter(None, _get_terms(left))) or None, _get_terms(right)
    factors = {factor for term in terms for factor, is_name in term if not is_name}
    renamed = {old: new for old in factors if (new := _migrate_factor(old)) != old}
    has_column = ((INTERCEPT, True),) in terms and not is_intercept_categorical
    is_shadowed = has_column and (() in terms or not has_intercept)
    with suppress(ModelError):
        if not renamed and not is_shadowed and parse(text) == Formula(text, response, terms):
            return MigratedFormula(text, {})
    prefix, suffix = f"{_format_terms(left)} ~ " if response else "", ""
    if is_shadowed and has_intercept:  # the column overwrote the intercept
        prefix += f"0 + {INTERCEPT} + "
    elif is_shadowed:  # and was deleted with it
        suffix = f" - {INTERCEPT}"
    elif () not in terms:
        prefix += "0 + " if terms else "0"
    expanded_text = prefix + (_format_terms(right) or "1" * len(terms)) + suffix
    if len(expanded_text) <= MAX_LENGTH:
        return MigratedFormula(expanded_text, renamed)
    return MigratedFormula(prefix + recorder.last_text + suffix, renamed)


def _split_sides(text: str) -> tuple[str, str]:
    """Return the text on the left of the '~', if any, and on its right."""
    from formulaic.errors import FormulaSyntaxError
    from formulaic.parser.algos.tokenize import tokenize

    with suppress(FormulaSyntaxError):
        for token in tokenize(text):
            if token.kind is token.Kind.OPERATOR and "~" in token.token:
                index = text.index("~", token.source_start)
                return text[:index], text[index + 1 :]
    return "", text


class _TextRecorder:
    """Spells each operator's result, without its intercept, as formulaic evaluates it.

    Only an operator that is now an error is expanded into its terms. This serves a formula whose
    full expansion exceeds `MAX_LENGTH`.
    """

    def __init__(self) -> None:
        self.last_text = ""
        self.results: dict[int, tuple[Any, str]] = {}  # by id(), which the reference keeps unique

    def record_operator(self, symbol: str, operands: tuple[Any, ...], terms: Any) -> Any:
        texts = [self._pop_text(operand) for operand in operands]
        if symbol == "+":
            text = " + ".join(filter(None, texts))
        elif symbol == "-" and len(operands) == 2 and _get_terms(operands[1]) == ((),):
            text = texts[0]
        elif len(operands) == 2 and _is_valid_operator(symbol, operands, len(terms)):
            right_text = texts[1] if symbol in POWERS else f"({texts[1]})"
            text = f"(({texts[0]}) {'%in%' if symbol == 'in' else symbol} {right_text})"
        else:
            text = _format_terms(terms)
        self.results[id(terms)], self.last_text = (terms, text), text
        return terms

    def _pop_text(self, terms: Any) -> str:
        return self.results.pop(id(terms))[1] if id(terms) in self.results else _format_terms(terms)


def _is_valid_operator(symbol: str, operands: tuple[Any, ...], term_count: int) -> bool:
    """Whether it gives the same terms without an error. Any with a number is taken to differ."""
    left, right = ([term.factors for term in operand] for operand in operands)
    is_power = symbol in POWERS
    if not left or not right or (is_power and (len(right) > 1 or str(right[0][0]) == "1")):
        return False
    terms = left if is_power else [x for x in left if symbol != "-" or x != ("1",)] + right
    if any(factor.eval_method.value == "literal" for term in terms for factor in term):
        return False
    spelled = [[tuple(factor.expr for factor in term) for term in x] for x in (left, right)]
    return find_lost_term(symbol, spelled, term_count) is None


def _get_terms(terms: Any) -> tuple[Term, ...]:
    keys = ([(x.expr, x.eval_method.value == "lookup") for x in term.factors] for term in terms)
    return tuple(tuple(key for key in term if key != ("1", False)) for term in keys)


def _format_terms(terms: Any) -> str:
    """Return the sum of formulaic's terms, without the intercept."""
    return " + ".join(
        ":".join(_format_factor(*key) for key in term) for term in _get_terms(terms) if term
    )


@lru_cache(maxsize=1024)  # a factor recurs in many terms
def _format_factor(text: str, is_name: bool) -> str:
    if NUMBER.fullmatch(text) and not is_name:
        return text
    return format_factor(text if is_name else _migrate_factor(text), is_column=is_name)


def _migrate_factor(text: str) -> str:
    """Return the factor with the names and options as they were understood."""
    text = TOKEN.sub(_migrate_token, text)
    with suppress(ValueError, TypeError, RecursionError):  # it was invalid, and stays so
        match call := parse_expression(text):
            case ast.Call(ast.Name(name), [column, *_], keywords) if name in TRANSFORMS:
                options = bind_options(name, call)
                migrated = {key: _migrate_option(key, value) for key, value in options.items()}
                if migrated != options or len({x.arg for x in keywords}) < len(keywords):
                    arguments = (f"{key}={value!r}" for key, value in migrated.items())
                    return f"{name}({ast.unparse(column)}, {', '.join(arguments)})"
    return text


def _migrate_token(match: re.Match[str]) -> str:
    """Python normalised the Unicode of a name without backticks, and `TRUE` was a column."""
    token = match[0]
    if token in R_CONSTANTS:
        return quote_name(token)
    return unicodedata.normalize("NFKC", token) if WORD.fullmatch(token) else token


def _migrate_option(name: str, value: Any) -> Any:
    if name in BOOLEAN_OPTIONS:
        return bool(value)
    if name == "knots" and not isinstance(value, list | tuple | None):
        return [float(knot) for knot in sorted(value or [])]
    return value


def _migrate_grouping(text: str, levels: dict[str, list[Label]]) -> str:
    """Return the text of strata or groups, and add its new key to `levels`."""
    if len(text) > MAX_LENGTH:
        return text
    if re.fullmatch(r"C\(.*\)", text):
        old_key, text = text, _migrate_factor(text)
    elif text.isidentifier() and not keyword.iskeyword(text):
        old_key, text = f"C({text})", unicodedata.normalize("NFKC", text)
    else:
        return text
    if old_key in levels:
        with suppress(ModelError):  # the model's own check reports it
            levels[grouping_factor(text)] = levels[old_key]
    return text
