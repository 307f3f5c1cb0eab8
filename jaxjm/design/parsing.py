"""Runs formulaic's parser, and stops it before a short formula expands without bound.

formulaic sees an alias in place of each factor, so a column's name cannot affect the parsing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from jaxjm.design.factors import normalize_factor
from jaxjm.design.limits import Allowance, check_length, describe_formula
from jaxjm.design.operator_checks import (
    check_tokens,
    find_lost_term,
    get_response_token,
    is_factor,
)
from jaxjm.design.r_syntax import has_labels
from jaxjm.design.syntax import (
    add_error_context,
    format_factor,
    is_name,
    split_formula,
    unquote_name,
)
from jaxjm.errors import ModelError

MAX_TERMS = 5_000
MAX_FACTORS = 10  # in one term
MAX_PRODUCTS = 200_000
REMEDY = "Use fewer interactions, or a lower power."

Term = tuple[tuple[str, bool], ...]
"""The text of each factor, and whether that is just a column's name. The intercept has none."""

OperatorCallback = Callable[[str, tuple[Any, ...], Any], Any]
"""Takes an operator's symbol, operands and result, and returns the result to use."""


def parse_terms(text: str) -> tuple[tuple[Term, ...] | None, tuple[Term, ...]]:
    """Return the response, if there is one, and the terms. Nothing is evaluated."""
    check_length(text)
    with add_error_context(f"Cannot read the formula {text!r}"):
        tokens = split_formula(text)
    split_index = tokens.index("~") + 1 if "~" in tokens else 0
    left_tokens, right_tokens = tokens[: max(0, split_index - 1)], tokens[split_index:]
    response = ((_parse_response(text, left_tokens),),) if left_tokens else None
    with add_error_context(f"Cannot read the formula {text!r}"):
        check_tokens(right_tokens)
    return response, _expand_tokens(text, right_tokens)


def expand_formula(text: str, subject: str, callback: OperatorCallback) -> Any:
    """Return formulaic's terms for one side of a formula, with the intercept unless it is removed.

    `subject` starts the message of an error.
    """
    import formulaic  # slow to import, and the kernels do not need it

    text = f"1 + {text}" if text.strip() else "1"
    try:
        return formulaic.Formula(text, _parser=_bounded_parser(subject, callback))
    except ModelError:
        raise
    except Exception:  # malformed text raises errors of many kinds
        raise ModelError(f"{subject} is malformed. Check its operators and brackets.") from None


def _parse_factor(token: str) -> tuple[str, bool]:
    if is_name(token):
        return unquote_name(token), True
    return normalize_factor(token[1:-1] if token.startswith("{") else token), False


def _parse_response(text: str, tokens: list[str]) -> tuple[str, bool]:
    if has_labels(" ".join(tokens)) and not tokens[0].startswith(("Surv(", "cbind(")):
        raise ModelError(
            f"The response of {text!r} has labels. Write the plain column on the left of the '~', "
            "with backticks if its name needs them, and give family=Bernoulli(levels=[no, yes]) "
            "or Ordinal(levels=[lowest, ..., highest])."
        )
    with add_error_context(f"Cannot read the formula {text!r}"):
        token = get_response_token(tokens)
    return _parse_factor(token)


def _expand_tokens(text: str, tokens: list[str]) -> tuple[Term, ...]:
    from formulaic.parser.types import OrderedSet
    from formulaic.parser.types import Term as FormulaicTerm

    factors = {token: _parse_factor(token) for token in filter(is_factor, tokens)}
    aliases = {x: f"x{index}" for index, x in enumerate(dict.fromkeys(factors.values()))}
    factors_by_alias = {alias: factor for factor, alias in aliases.items()}
    spellings = {alias: format_factor(x, is_column=kind) for (x, kind), alias in aliases.items()}

    def format_terms(terms: Any) -> list[tuple[str, ...]]:
        return [tuple(spellings.get(x.expr, x.expr) for x in term.factors) for term in terms]

    def check_operator(symbol: str, operands: tuple[Any, ...], terms: Any) -> Any:
        if symbol == "+":
            return terms
        if symbol != "-":  # formulaic takes 1:a for another term than a
            terms = OrderedSet(
                FormulaicTerm([x for x in term.factors if x.expr != "1"] or term.factors)
                for term in terms
            )
        if problem := find_lost_term(symbol, [*map(format_terms, operands)], len(terms)):
            raise ModelError(f"In {text!r}, {problem}.")
        return terms

    aliased_text = " ".join(aliases[factors[x]] if x in factors else x for x in tokens)
    return tuple(
        tuple(factors_by_alias[x.expr] for x in term.factors if x.expr != "1")
        for term in expand_formula(aliased_text, describe_formula(text), check_operator)
    )


def _bounded_parser(subject: str, callback: OperatorCallback) -> Any:
    from formulaic.parser import DefaultFormulaParser

    # While it inserts an intercept, formulaic runs any call on the left of a '~' as Python.
    parser = DefaultFormulaParser(include_intercept=False, feature_flags=set())
    products = Allowance(MAX_PRODUCTS, "products of two terms while it expands", REMEDY)

    def bounded(symbol: str, expand: Callable[..., Any], *sides: Any, **options: Any) -> Any:
        products.spend(_n_products(symbol, *sides), subject)
        terms = expand(*sides, **options)
        Allowance(MAX_TERMS, "terms", REMEDY).spend(len(terms), subject)
        if symbol not in "+-":
            longest = max((len(term.factors) for term in terms), default=0)
            Allowance(MAX_FACTORS, "factors in a term", REMEDY).spend(longest, subject)
        return callback(symbol, sides, terms)

    for symbol, operators in parser.operator_resolver.operator_table.items():
        for operator in (x for x in operators if not x.structural):
            operator.to_terms = partial(bounded, symbol, operator.to_terms)
    return parser


def _n_products(symbol: str, left: Any = (), right: Any = ()) -> int:
    """How often the operator will multiply two terms, counting those that repeat."""
    if symbol in ("**", "^"):
        exponent = str(next(iter(right), ""))
        power = int(exponent) if exponent.isdecimal() else 1  # formulaic refuses any other
        return (power - 1) * max(1, len(left)) ** min(power, 64)
    if symbol in ("/", "in"):
        return len(left) + len(right)
    return len(left) * len(right) if symbol in ("*", ":") else 0
