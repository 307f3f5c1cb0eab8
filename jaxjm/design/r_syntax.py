"""Translates a factor in R's syntax, so that an error can name its replacement.

The translation is only ever shown to the user. No formula is accepted through it.
"""

import ast
import re
from functools import reduce
from typing import NoReturn

from jaxjm.design.syntax import R_CONSTANTS, STRING, TOKEN, parse_expression, unquote_name
from jaxjm.errors import ModelError

MAX_RANGE_LENGTH = 100
TOKEN_REPLACEMENTS = {"^": "**", "%in%": "in", "&": "and", "&&": "and", "|": "or", "||": "or"}
TOKEN_REPLACEMENTS |= {"!": "not", **R_CONSTANTS}
OPTION_VALUES = {"T": "True", "F": "False", "NULL": "None"}
SPLINE_OPTIONS = {"df": "df", "knots": "knots", "degree": "degree"}
SPLINE_OPTIONS |= {"intercept": "include_intercept", "Boundary.knots": "Boundary.knots"}


def _expand_keys(values: dict[str, str]) -> dict[str, str]:
    return {name: value for names, value in values.items() for name in names.split()}


# Functions that take the same arguments under another name.
FUNCTION_NAMES = _expand_keys(
    {
        "factor as.factor as.character": "C",
        "pmin min": "minimum",
        "pmax max": "maximum",
        "plogis invlogit inv.logit vexpit": "expit",
        "vexp": "exp",
        "ln vlog": "log",
        "vlog2": "log2",
        "vlog10": "log10",
        "vsqrt": "sqrt",
        "vabs": "abs",
        "if_else np.where": "ifelse",
        "area": "average",
        "velocity": "slope",
    }
)
# Functions of one argument x.
FUNCTION_TEMPLATES = _expand_keys(
    {
        "as.numeric as.integer as.double": "{x}",
        "qlogis logit": "log({x} / (1 - {x}))",
        "poly2 square np.square": "{x} ** 2",
        "poly3": "{x} ** 3",
        "poly4": "{x} ** 4",
    }
)
# Functions that have no translation. x is the first argument, and name is x as an option's value.
FUNCTION_HINTS = _expand_keys(
    {
        "Surv": "the outcome is not part of a formula. Leave out Surv(...) ~, and name its columns "
        "in JointModel(event_time=..., status=...), with entry=... for a start time. Interval "
        "censoring has no counterpart",
        "cbind": "a marker has one response. For successes and failures, make {x} the response, "
        "with family=Binomial(trials=...) and the column of their sum. For a detection limit, give "
        "family=CensoredGaussian(...). For several outcomes, give each its own Marker",
        "strata": "strata are an option of the event. Leave out the term, and write "
        "Event(..., strata={name}). It takes one column, so combine several in the table",
        "cluster": "leave out the term. fit(..., robust=True) gives sandwich standard errors by "
        "patient; clusters of patients have no counterpart",
        "offset": "an offset has no counterpart. Write {x} to estimate its coefficient instead",
        "frailty.gaussian frailty.gamma frailty.t": "a frailty term has no counterpart. For a "
        "patient's repeated events, give Recurrent(..., frailty=True)",
        "tt": "write a coefficient that varies with time as a product with the column that "
        "JointModel(time=...) names, such as {x} + {x}:time",
        "pspline s te ti ridge": "a penalised term has no counterpart. For an unpenalised spline, "
        "write ns({x}, df=4)",
        "rcs nsk cr": "write ns({x}, df=4), or give its knots=[...], lower_bound= and "
        "upper_bound=. It is a natural cubic spline in another basis, with df + 1 knots in all",
        "lsp lspline": "write a linear spline as bs({x}, degree=1, df=2), or give its knots=[...]",
        "tv": "write a coefficient that varies with time as a product with a spline, such as "
        "value(y) + value(y):ns({x}, df=2)",
        "interaction": "write an interaction as a product of columns, such as drug:sex",
        "ordered as.ordered": "polynomial contrasts have no counterpart. Write C({x}) to compare "
        "each level with the first",
        "cut": "write an indicator for each break, such as I({x} > 60), or add the intervals to "
        "the table as a column",
        "Dexpit Dexp": "the slope of a transformed marker has no counterpart, because a term has "
        "one association. slope(marker) is that of the linear predictor",
        "Delta": "a change over a window has no counterpart. slope(marker) is the current rate, "
        "and value(marker, lag=1) is an earlier value",
        "acceleration": "a second derivative has no counterpart. slope(marker) is the first",
        "coefs": "write shared({x}) for a marker's random effects. zero_ind has no counterpart",
        "pdDiag pdIdent pdCompSymm pdBlocked": "a structured covariance within a marker has no "
        "counterpart. Give only the terms, such as random='1 + time', whose covariance is "
        "unstructured; Normal(blocks='markers') makes markers independent",
        "list pdSymm pdLogChol": "give only the terms, such as random='1 + time'. Random effects "
        "are always by patient",
        "corAR1 corCAR1 corExp AR": "serial correlation is an option of the marker. Leave out the "
        "term, and write Marker(..., serial=Autoregressive())",
        "mixture": "latent classes have no counterpart. Write {x} for a common coefficient",
        "cause cause1 cause2 contrast": "each Event and each Marker has its own formula and "
        "coefficients. Write {x} in those that it belongs to",
        "Q": "write a column's name in backticks, such as `body mass`",
        "lag lead diff cumsum rank mean median sd is.na round floor ceiling trunc sign tan sinh "
        "cosh asin acos atan qnorm pnorm paste paste0": "that function has no counterpart. Add "
        "its result to the table as a column",
    }
)
LEVEL_FUNCTIONS = ("C", "factor", "as.factor", "ordered", "as.ordered", "relevel")


def translate_factor(text: str) -> str | None:
    """Return the factor in jaxjm's syntax, or None if it has none of R's.

    Raises a `ModelError` with the alternative if a part has no translation.
    """
    tokens = TOKEN.findall(text)
    _reject_untranslatable(text)
    translated_tokens = _translate_tokens(tokens)
    is_changed = translated_tokens != tokens
    tree = parse_expression(" ".join(translated_tokens) if is_changed else text)
    original = ast.unparse(tree)
    tree = _Translation().visit(tree)
    if not is_changed and ast.unparse(tree) == original:
        return None
    return ast.unparse(tree) if isinstance(tree, ast.Call) else f"I({ast.unparse(tree)})"


def has_labels(text: str) -> bool:
    """Whether the factor makes a column categorical, or compares one with text."""
    tokens = TOKEN.findall(text)
    return any(map(STRING.fullmatch, tokens)) or tokens[:2] in ([x, "("] for x in LEVEL_FUNCTIONS)


def _reject_untranslatable(text: str) -> None:
    """Works on tokens, because the arguments of these functions need not be valid Python."""
    matches = list(TOKEN.finditer(text))
    for index, match in enumerate(matches):
        if match[0] in ("%%", "%/%"):
            raise ModelError(f"{match[0]} has no counterpart. Add its result to the table")
        if match[0] in FUNCTION_HINTS and [x[0] for x in matches[index + 1 : index + 2]] == ["("]:
            argument = _get_first_argument(text, matches[index + 2 :])
            name = repr(unquote_name(argument))
            raise ModelError(FUNCTION_HINTS[match[0]].format(x=argument, name=name))


def _get_first_argument(text: str, matches: list[re.Match[str]]) -> str:
    depth = 0
    for match in matches:
        if not depth and match[0] in (",", ")"):
            return text[matches[0].start() : match.start()].strip() or "x"
        depth += (match[0] in ("(", "[")) - (match[0] in (")", "]"))
    return "x"


def _translate_tokens(tokens: list[str]) -> list[str]:
    """Replace the operators and literals that Python lacks, or parses differently."""
    result: list[str] = []
    for token in tokens:
        previous = result[-1] if result else ""
        if token in ("::", "$") and result:  # a package or a data frame
            result.pop()
        elif previous == ":" and token.isdecimal() and len(result) > 1 and result[-2].isdecimal():
            first, last = int(result[-2]), int(token)
            is_short = 0 <= last - first < MAX_RANGE_LENGTH
            result[-2:] = [str([*range(first, last + 1)])] if is_short else [*result[-2:], token]
        elif previous == "=" and token in OPTION_VALUES:
            result.append(OPTION_VALUES[token])
        else:
            result.append(TOKEN_REPLACEMENTS.get(token) or re.sub(r"^(\d+)L$", r"\1", token))
    return result


def _fill_template(template: str, **nodes: ast.expr) -> ast.expr:
    arguments = {key: f"({ast.unparse(node)})" for key, node in nodes.items()}
    return parse_expression(template.format(**arguments))


def _reject_label(column: ast.expr, levels: str) -> NoReturn:
    raise ModelError(
        f"use C({ast.unparse(column)}, levels={levels}) for a categorical column, with all its "
        "levels. The first is the reference, and each other gets a coefficient. To merge "
        "levels, recode the column"
    )


class _Translation(ast.NodeTransformer):
    """Each method translates a node's children first."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        template = "minimum({a}, {b})" if isinstance(node.op, ast.And) else "maximum({a}, {b})"
        return reduce(lambda a, b: _fill_template(template, a=a, b=b), node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return _fill_template("{x} == 0", x=node.operand) if isinstance(node.op, ast.Not) else node

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        match node:
            case ast.Compare(column, [_], [ast.Constant(str() as label)]):
                _reject_label(column, f"[..., {label!r}]")
            case ast.Compare(column, [ast.In()], [ast.List(values) | ast.Tuple(values)]) if values:
                tests = [self.visit(ast.Compare(column, [ast.Eq()], [x])) for x in values]
                return reduce(lambda a, b: ast.BinOp(a, ast.Add(), b), tests)
            case ast.Compare(column, [ast.In()], [ast.Constant() as value]):
                return self.visit(ast.Compare(column, [ast.Eq()], [value]))
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.func, ast.Name):
            return node
        name = node.func.id = FUNCTION_NAMES.get(node.func.id, node.func.id)
        options = {str(option.arg): option.value for option in node.keywords}
        match name, [*node.args, *options.values()]:
            case "c", values:
                return ast.List(values)
            case _, [x] if name in FUNCTION_TEMPLATES:
                return _fill_template(FUNCTION_TEMPLATES[name], x=x)
            case "log", [x, ast.Constant(2 | 10 as base)]:
                return _fill_template(f"log{base}({{x}})", x=x)
            case "log", [x, base]:
                return _fill_template("log({x}) / log({base})", x=x, base=base)
            case "ifelse", [test, ast.Constant(1), ast.Constant(0)] if not options:
                return test
            case "ifelse", [test, a, ast.Constant(0)] if not options:
                return _fill_template("{test} * {a}", test=test, a=a)
            case "ifelse", [test, a, b] if not options:
                return _fill_template("{test} * {a} + (1 - {test}) * {b}", test=test, a=a, b=b)
            case "relevel", [ast.Call(ast.Name("C"), [column]) | column, reference]:
                _reject_label(column, f"[{ast.unparse(reference)}, ...]")
            case "C", [ast.Compare() as test]:
                return test
            case "scale", [x, *_] if options and options.keys() <= {"center", "scale"}:
                return _translate_scale(x, options) if len(node.args) == 1 else node
            case "ns" | "bs", _:
                node.keywords = [y for x in node.keywords for y in _translate_spline_option(x)]
        return node


def _translate_scale(x: ast.expr, options: dict[str, ast.expr]) -> ast.expr:
    center, scale = (ast.unparse(options.get(k, ast.Constant(True))) for k in ("center", "scale"))
    if scale == "True":
        if center != "True":
            raise ModelError("write scale(x), center(x), or numbers, as in I((x - 60) / 10)")
        return _fill_template("scale({x})", x=x)
    template = {"True": "center({x})", "False": "{x}"}.get(center, "({x} - {center})")
    return _fill_template(template + " / {scale}" * (scale != "False"), x=x, **options)


def _translate_spline_option(option: ast.keyword) -> list[ast.keyword]:
    """R matches any unique prefix of an option's name, as in `B = c(0, 10)`."""
    names = [new for old, new in SPLINE_OPTIONS.items() if old.startswith(str(option.arg))]
    match names, option.value:
        case ["Boundary.knots"], ast.List([lower, upper]) | ast.Tuple([lower, upper]):
            return [ast.keyword("lower_bound", lower), ast.keyword("upper_bound", upper)]
        case ["Boundary.knots"], _:
            raise ModelError("write Boundary.knots as two numbers, lower_bound= and upper_bound=")
        case ["include_intercept"], ast.Constant(False):
            return []
        case [name], value:
            return [ast.keyword(name, value)]
    return [option]
