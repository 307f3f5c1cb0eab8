"""Rejects operators that would drop or merge a term in silence, and malformed formulas.

Outside a function, operators combine terms and do no arithmetic: `a * a`, `a**2`, `1 / a` and
`a - 5` would all expand to `a`.
"""

import re
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NoReturn

from jaxjm.design.syntax import (
    BACKTICKS_HINT,
    NUMBER,
    STRING,
    ReplaceableError,
    is_name,
    quote_name,
)
from jaxjm.errors import ModelError

OPENERS, CLOSERS = ("(", "["), (")", "]")
SIGNS, POWERS, BARS = ("+", "-"), ("**", "^"), ("|", "||")
PRODUCTS = ("*", ":", "/", "%in%", *POWERS)
LOGICAL_OPERATORS = ("<", "<=", ">", ">=", "==", "!=", "&", "&&", "!", "%%", "%/%")
INTERCEPT_TERM = ("1",)
TOKEN_HINTS = {
    ".": "'.' does not stand for the other columns. List each one",
    "$": "a formula reads the tables' columns. Leave out the table's name and the '$'",
    "::": "leave out the package's name and the '::'",
    "~": "it has more than one '~'",
}
WHOLE_FACTOR = re.compile(r"(C|bs|ns|poly)\(")

Terms = Sequence[tuple[str, ...]]
"""The tokens of each term's factors."""


def is_factor(token: str) -> bool:
    return is_name(token) or (len(token) > 1 and token.endswith((")", "]", "}")))


def check_tokens(tokens: list[str]) -> None:
    """Raise a `ModelError` unless the right side of a formula is a valid combination of terms."""
    _reject_grouping(tokens)
    _check_grammar(tokens)
    padded_tokens = ["", *tokens, ""]
    for index, (token, depth) in enumerate(zip(tokens, _compute_depths(tokens), strict=True)):
        previous, following = padded_tokens[index], padded_tokens[index + 2]
        if (
            token in LOGICAL_OPERATORS
            or (token == "%in%" and (following.startswith("c(") or following.isdecimal()))
            or (token in POWERS and not re.fullmatch("[1-9][0-9]*", following))
        ):
            _reject_arithmetic(tokens, index)
        if STRING.fullmatch(token):
            raise ModelError(f"{token} is text. For a column, write {quote_name(token[1:-1])}")
        if not NUMBER.fullmatch(token) or previous in POWERS:
            continue
        if token != "1" and following in (*PRODUCTS, *LOGICAL_OPERATORS):
            _reject_arithmetic(tokens, index + 1)
        if token not in ("0", "1") or (token == "0" and previous in PRODUCTS):
            _reject_arithmetic(tokens, index + (1 if previous in ("", *OPENERS) else -1))
        if depth and (token == "0" or previous == "-"):
            example = (
                f", such as {_format_arithmetic(tokens, index - 1)}" if previous == "-" else ""
            )
            raise ModelError(
                "the intercept cannot be removed inside brackets. Start the terms with 0 + to "
                f"remove it, and write arithmetic inside I(){example}"
            )


def get_response_token(tokens: list[str]) -> str:
    """Return the one factor on the left of a '~'."""
    inner_tokens = [token for token in tokens if token not in ("(", ")")]
    _check_grammar(tokens)
    if len(inner_tokens) == 1 and is_factor(inner_tokens[0]):
        return inner_tokens[0]
    raise ModelError(
        "a marker needs one response, so give each outcome its own Marker. Arithmetic goes "
        f"inside I(), such as I({_join_tokens(tokens)})"
    )


def find_lost_term(symbol: str, operands: Sequence[Terms], term_count: int) -> str | None:
    """Describe the term that an operator would drop, if any. Its result has `term_count` terms."""
    left, right = operands if len(operands) == 2 else ((), operands[0])
    if symbol == "-":
        return _find_absent_term(left, right)
    if symbol in POWERS:
        (exponent,) = right[0]
        if int(exponent) == 1 or term_count > len(left):
            return None
        base = " + ".join(":".join(term) for term in left)
        subject = base if len(left) == len(left[0]) == 1 else f"({base})"
        is_sum = all(len(term) == 1 for term in left)
        return (
            f"{subject}{symbol}{exponent} is the same as {subject}, because {symbol} forms the "
            "interactions of different terms. "
            + _format_power_hint(subject if is_sum else left[0][0], exponent)
        )
    if symbol == "/" and list(left) == [INTERCEPT_TERM]:
        divisor = " + ".join("*".join(term) for term in right)
        divisor = divisor if len(right) == len(right[0]) == 1 else f"({divisor})"
        return f"/ nests terms and does not divide. For the reciprocal, write I(1 / {divisor})"
    left_factors = set(chain(*left)) - {"1"}
    for factor in filter(left_factors.__contains__, chain(*right)):
        return (
            f"{factor} is multiplied by itself, which in a formula gives just {factor}. "
            f"{_format_power_hint(factor, '2')}"
        )
    return None


def _find_absent_term(left: Terms, right: Terms) -> str | None:
    present = {frozenset(term) for term in (*left, INTERCEPT_TERM)}
    for term in (term for term in right if frozenset(term) not in present):
        minuend = f"{'*'.join(left[-1])} " if left and left[-1] != INTERCEPT_TERM else ""
        return (
            f"- removes the term {':'.join(term)}, which is not among those before it. Leave it "
            f"out, or write arithmetic inside I(), such as I({minuend}- {'*'.join(term)}). A "
            "column's name with a hyphen goes in backticks"
        )
    return None


def _format_power_hint(base: str, exponent: str) -> str:
    if WHOLE_FACTOR.match(base):
        return "Write it once"
    if base.startswith("{"):
        base = f"({base[1:-1]})"
    return f"For a power, write I({base}**{exponent})"


def _compute_depths(tokens: list[str]) -> list[int]:
    """Return the number of open brackets after each token."""
    return list(accumulate((token in OPENERS) - (token in CLOSERS) for token in tokens))


def _check_grammar(tokens: list[str]) -> None:
    """Require operands and operators to alternate, and brackets to balance."""
    previous, expects_operand = "", True
    for token in tokens:
        is_operand = is_factor(token) or NUMBER.fullmatch(token) or STRING.fullmatch(token)
        if token in TOKEN_HINTS:
            raise ModelError(TOKEN_HINTS[token])
        if is_operand or token in OPENERS:
            if not expects_operand:
                raise ModelError(
                    f"there is no operator between {previous!r} and {token!r}. Join terms with "
                    f"+, and leave no space before a function's bracket. {BACKTICKS_HINT}"
                )
        elif token not in (*SIGNS, *PRODUCTS, *LOGICAL_OPERATORS, *CLOSERS):
            raise ModelError(f"{token!r} is not an operator. Join terms with +. {BACKTICKS_HINT}")
        elif expects_operand and token not in (*SIGNS, "!"):
            raise ModelError(f"a term is missing before {token!r}")
        elif token in SIGNS and previous in PRODUCTS and previous not in POWERS:
            raise ModelError(f"a term is missing after {previous!r}")
        previous, expects_operand = token, not is_operand and token not in CLOSERS
    if tokens and expects_operand:
        raise ModelError(f"a term is missing after {previous!r}")
    depths = [0, *_compute_depths(tokens)]
    if min(depths) < 0 or depths[-1] > 0:
        raise ModelError("its brackets do not match")


def _reject_grouping(tokens: list[str]) -> None:
    """Name the replacement of lme4's `(time | id)` and nlme's `~ time | id`."""
    bar_indices = [index for index, token in enumerate(tokens) if token in BARS]
    if not bar_indices:
        return
    depths, end = _compute_depths(tokens), bar_indices[0]
    start = end
    while start > 0 and (tokens[start - 1] not in OPENERS or depths[start - 1] > depths[end]):
        start -= 1
    terms = _join_tokens(tokens[start:end]) or "1"
    hint = ""
    if tokens[end] == "||" or len(bar_indices) > 1:
        hint = ". Uncorrelated effects within a marker have no counterpart"
    raise ModelError(
        f"random effects are an option of the marker. Leave out the '|' with its terms and its "
        f"group, and write Marker(..., random={terms!r}). They are always by patient, as "
        f"JointModel(id=...) names them: other or nested groups have no counterpart{hint}"
    )


def _reject_arithmetic(tokens: list[str], index: int) -> NoReturn:
    example = _format_arithmetic(tokens, index)
    raise ReplaceableError(
        "outside a function, operators combine terms and do no arithmetic. That goes inside I(), "
        f"such as {example}",
        example,
    )


def _format_arithmetic(tokens: list[str], index: int) -> str:
    """Return the operator at `index` with its operands, inside I()."""
    depths = _compute_depths(tokens)
    depth = depths[min(index, len(tokens) - 1)]
    start = 0 if index == 0 else index if tokens[index : index + 1] == ["!"] else index - 1
    while start > 0 and (depths[start - 1] > depth or tokens[start] in CLOSERS):
        start -= 1
    end = index + 1
    while end < len(tokens) and (depths[end] > depth or tokens[end] in SIGNS):
        end += 1
    if tokens[index : index + 1] == ["%in%"] and tokens[end + 1 : end + 2] == [":"]:  # a range
        return f"I({_join_tokens(tokens[start : end + 3])})"
    if not any(map(is_factor, operation := tokens[start : end + 1])):
        return "I(age / 10)"
    return f"I({_join_tokens([{'^': '**', ':': '*'}.get(x, x) for x in operation])})"


def _join_tokens(tokens: list[str]) -> str:
    """Join them with a space on each side of a binary operator, except in `a:b` and `a**2`."""
    operators = (*SIGNS, "*", "/", "%in%", *LOGICAL_OPERATORS)
    return "".join(
        f" {token} " if token in operators and previous not in ("", "(", *POWERS) else token
        for previous, token in pairwise(["", *tokens])
    )
