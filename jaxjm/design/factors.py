"""Translates the text of one factor of a formula, such as `log(age)`, into expressions.

Only the syntax and the functions listed here are understood. Anything else is an error.
"""

import ast
import inspect
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from jaxjm.design.expressions import (
    Apply,
    Category,
    Expression,
    Feature,
    Label,
    Source,
    Variable,
    apply,
    features,
    sources,
)
from jaxjm.design.limits import check_length
from jaxjm.design.memory import Learnt, Memory, NeedsDataError
from jaxjm.design.r_syntax import translate_factor
from jaxjm.design.syntax import (
    ReplaceableError,
    add_error_context,
    parse_expression,
    quote_name,
    unquote_name,
)
from jaxjm.design.transforms import TRANSFORMS, check_option
from jaxjm.errors import ModelError, listing, suggestion
from jaxjm.kernels.forms import FORMS

OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
    ast.USub: "negative",
    ast.UAdd: "positive",
    ast.Lt: "less",
    ast.LtE: "less_equal",
    ast.Gt: "greater",
    ast.GtE: "greater_equal",
    ast.Eq: "equal",
    ast.NotEq: "not_equal",
}
UNARY = (
    "log",
    "log2",
    "log10",
    "log1p",
    "exp",
    "expm1",
    "expit",
    "sqrt",
    "abs",
    "sin",
    "cos",
    "tanh",
)
ARITY = {"I": 1, **dict.fromkeys(UNARY, 1), "minimum": 2, "maximum": 2}
ASSOCIATIONS = (*FORMS, "shared", "frailty")
KNOWN = (*ARITY, *TRANSFORMS, "C", *ASSOCIATIONS)


@dataclass(frozen=True)
class Factor:
    """A factor's columns, by name.

    If they sum to one, `reduced` holds those that remain beside an intercept.
    """

    columns: dict[str, Expression]
    reduced: dict[str, Expression] | None = None


def read_factor(text: str, memory: Memory, *, is_name: bool) -> Factor:
    """`is_name` says that the text is a column's name, and not an expression."""
    with add_error_context(f"Cannot use {text!r} in a formula"):
        return _named_column(text, memory) if is_name else _Translator(text, memory).factor()


def normalize_factor(text: str) -> str:
    """Return an expression's text as coefficients are named. R's syntax raises its replacement."""
    with add_error_context(f"Cannot use {text!r} in a formula"):
        if (replacement := translate_factor(text)) is None:
            return ast.unparse(parse_expression(text))
        with suppress(NeedsDataError):  # any other error means that the replacement would fail
            _Translator(replacement, Memory(Learnt())).factor()
        raise ReplaceableError(f"write {replacement} instead", replacement)


def factor_sources(text: str, *, is_name: bool) -> tuple[Source, ...]:
    """The columns that a factor reads, before anything is learnt."""
    try:
        return sources(*read_factor(text, Memory(Learnt()), is_name=is_name).columns.values())
    except NeedsDataError:
        translator = _Translator(text, Memory(Learnt()))
    match translator.tree:
        case ast.Call(ast.Name("C")):
            return tuple(Category(name, ()) for name in translator.names())
    return tuple(map(Variable, translator.names()))


def grouping_factor(text: str) -> str:
    """The categorical factor for strata or groups, which are given as a name or as `C(...)`."""
    check_length(text)
    if not re.fullmatch(r"C\(.*\)", text, re.DOTALL):
        return f"C({quote_name(unquote_name(text))})"
    match parse_expression(normalize_factor(text)):
        case ast.Call(ast.Name("C")):
            return text
    raise ModelError(f"Strata and groups are one column or C(column, levels=[...]), not {text!r}.")


def _named_column(name: str, memory: Memory) -> Factor:
    levels = memory.levels(name, name, always=False)
    return Factor({name: Variable(name)}) if levels is None else _dummies(name, name, levels)


def _dummies(text: str, name: str, levels: tuple[Label, ...]) -> Factor:
    kinds = {isinstance(level, str) for level in levels if isinstance(level, Label)}
    if len(kinds) != 1 or len(set(levels)) < len(levels) or None in levels:
        raise ModelError(f"its levels {list(levels)} must be distinct, and all text or all numbers")
    codes = Category(name, levels)
    dummies = [(level, Apply("equal", (codes, float(k)))) for k, level in enumerate(levels)]
    return Factor(
        {f"{text}[{level}]": dummy for level, dummy in dummies},
        {f"{text}[T.{level}]": dummy for level, dummy in dummies[1:]},
    )


class _Translator:
    def __init__(self, text: str, memory: Memory) -> None:
        self.text, self.memory = text, memory
        self.tree = parse_expression(text)

    def names(self, node: ast.AST | None = None) -> list[str]:
        """Of the columns in the factor, or in one node of it."""
        match node := node or self.tree:
            case ast.Name():
                return [self._name(node)]
            case ast.Call() if _is_association(node):
                return []
        parts = node.args if isinstance(node, ast.Call) else ast.iter_child_nodes(node)
        return [name for part in parts for name in self.names(part)]

    def factor(self) -> Factor:
        match tree := self.tree:
            case ast.Call(ast.Name("C")):
                return self._categorical(tree)
            case ast.Call(ast.Name("bs" | "ns" | "poly")):
                return self._basis(tree)
        # The syntax tree shows a mixture even where a transform has yet to learn from data.
        is_mixed = any(map(_is_association, ast.walk(tree))) and self.names()
        if is_mixed or len(features(expression := self._expression(tree))) > 1:
            raise ModelError(
                "it mixes an association term with another, or with a column. For an "
                "interaction with a column, write a product such as value(y):age"
            )
        if isinstance(expression, float):
            raise ModelError("it uses no column")
        return Factor({self.text: expression})

    def _name(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Name):
            raise ModelError(f"{ast.unparse(node)} is not a name")
        return unquote_name(node.id)

    def _expression(self, node: ast.expr) -> Expression:
        match node:
            case ast.Constant(int() | float() as value):
                return float(value)
            case ast.Constant(str()):
                raise ModelError(
                    "text cannot be part of a calculation. Put a column's name in backticks, or "
                    "use C(column, levels=[...]) for its labels"
                )
            case ast.Name():
                return Variable(self._name(node))
            case ast.UnaryOp(op, operand) if type(op) in OPERATORS:
                return self._apply(OPERATORS[type(op)], [operand])
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in OPERATORS:
                return self._apply(OPERATORS[type(op)], [a, b])
            case ast.Compare():
                raise ModelError("compare two values at a time, as in I((x > 1) * (x < 5))")
            case ast.Call():
                return self._call(node)
        raise ModelError(f"{ast.unparse(node)} is not arithmetic on columns")

    def _apply(self, function: str, arguments: list[ast.expr]) -> Expression:
        return apply(function, *map(self._expression, arguments))

    def _call(self, call: ast.Call) -> Expression:
        name = self._name(call.func).removeprefix("np.")
        if name not in KNOWN:
            raise ModelError(
                f"{name} is not a known function.{suggestion(name, KNOWN)} "
                f"The functions are {listing(KNOWN, len(KNOWN))}"
            )
        if name in ASSOCIATIONS:
            return self._feature(name, call)
        if name in ("center", "scale"):
            return self._transform(name, call)[0][0]
        if name not in ARITY:
            raise ModelError(f"{name}() must be a whole factor, and not part of a calculation")
        if call.keywords or len(call.args) != ARITY[name]:
            raise ModelError(f"{name}() takes {ARITY[name]} plain argument(s), and no keywords")
        return self._expression(call.args[0]) if name == "I" else self._apply(name, call.args)

    def _feature(self, form: str, call: ast.Call) -> Feature:
        match call:
            case ast.Call(_, [ast.Call() | ast.Constant() | ast.BinOp() as argument]):
                raise ModelError(
                    f"{form}() takes the name that JointModel gives to a marker or recurrent "
                    f"event, without quotes, and not {ast.unparse(argument)}"
                )
            case ast.Call(_, [name], []):
                return Feature(form, self._name(name))
            case ast.Call(_, [name], [ast.keyword("lag", given)]) if form in FORMS:
                if type(lag := _literal(given)) not in (int, float) or not 0 <= lag < math.inf:
                    raise ModelError("lag must be a number of 0 or more")
                return Feature(form, self._name(name), float(lag))
        unknown = [k.arg for k in call.keywords if k.arg != "lag" or form not in FORMS]
        raise ModelError(
            f"{form}() takes one name{' and, optionally, lag=' if form in FORMS else ''}, and not "
            f"{listing(unknown) or 'these arguments'}"
        )

    def _transform(self, name: str, call: ast.Call) -> tuple[list[Expression], dict[str, Any]]:
        """The transform's columns, and the options that it was given."""
        if not call.args or not sources(x := self._expression(call.args[0])) or features(x):
            raise ModelError(
                f"{name}() needs a column as its first argument. A function of an association "
                "term is written out, as in I(value(y) - 1) or value(y) + I(value(y) ** 2)"
            )
        if len({option.arg for option in call.keywords}) < len(call.keywords):
            raise ModelError("it repeats an option. Give each one once")
        options = bind_options(name, call)
        for option, value in options.items():
            check_option(option, value)
        learn = partial(self.memory.summary, ast.unparse(call), x)
        return TRANSFORMS[name](x, learn, **options), options

    def _basis(self, call: ast.Call) -> Factor:
        """Columns are numbered as formulaic numbers them."""
        expressions, options = self._transform(self._name(call.func), call)
        spans_intercept = bool(options.get("include_intercept"))
        first = 0 if spans_intercept or options.get("raw") else 1
        columns = {f"{self.text}[{k}]": column for k, column in enumerate(expressions, first)}
        return Factor(columns, dict(list(columns.items())[1:]) if spans_intercept else None)

    def _categorical(self, call: ast.Call) -> Factor:
        match call:
            case ast.Call(_, [ast.Name() as column], []):
                levels = self.memory.levels(self.text, self._name(column), always=True)
            case ast.Call(
                _,
                [ast.Name() as column],
                [ast.keyword("levels", ast.List() | ast.Tuple() as given)],
            ):
                levels = _literal(given)
            case _:
                raise ModelError(
                    "C() takes a column's name and, optionally, levels=[reference, ...]. Labels "
                    "and other contrasts have no counterpart"
                )
        return _dummies(self.text, self._name(column), tuple(levels or ()))


def _is_association(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name(name)):
            return name.removeprefix("np.") in ASSOCIATIONS
    return False


def bind_options(name: str, call: ast.Call) -> dict[str, Any]:
    """Return the arguments of a transform after its first, by name."""
    signature = inspect.signature(TRANSFORMS[name])
    option_names = list(signature.parameters)[2:]
    keywords = {str(option.arg): _literal(option.value) for option in call.keywords}
    try:
        bound = signature.bind(None, None, *map(_literal, call.args[1:]), **keywords)
    except TypeError as error:
        expected = f"the options {', '.join(option_names)}" if option_names else "no option"
        raise ModelError(f"{name}() takes one column and {expected}: {error}") from None
    return {key: value for key, value in bound.arguments.items() if key in option_names}


def _literal(node: ast.expr) -> Any:
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise ModelError(
            f"the option {ast.unparse(node)} must be a literal value, such as 2, True or [2, 4]"
        ) from None
