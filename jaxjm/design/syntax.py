"""The tokens of a formula, column names in backticks, and the syntax tree of one factor."""

import ast
import keyword
import re
from collections.abc import Iterator
from contextlib import contextmanager

from jaxjm.errors import DataError, ModelError

STRING = re.compile(r"""[ru]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")""", re.DOTALL)
QUOTED_NAME = re.compile(r"`(?:[^`]|``)++`")
WORD = re.compile(r"(?:[\w.]|[^\x00-\x7f\s])++")
NUMBER = re.compile(r"[0-9]+\.?[0-9]*|\.[0-9]+")
OPERATOR = r"%[\w*/]*%|\*\*|[<>=!]=|\|\||&&|::|\S"
TOKEN = re.compile(
    "|".join([STRING.pattern, QUOTED_NAME.pattern, WORD.pattern, OPERATOR]), re.DOTALL
)
# Inside a factor, any other Python keyword is a column's name, as in C(class).
KEYWORDS = ("and", "or", "not", "if", "else", "in", "is", "for", "True", "False", "None")
R_CONSTANTS = {"TRUE": "True", "FALSE": "False"}
BACKTICKS_HINT = "Put a column's name in backticks, such as `body mass`"


class ReplaceableError(ModelError):
    """An error whose message advises writing the factor `replacement` instead."""

    def __init__(self, message: str, replacement: str = "") -> None:
        super().__init__(message)
        self.replacement = replacement


@contextmanager
def add_error_context(prefix: str) -> Iterator[None]:
    """Start the message of an error with `prefix`, and make it a `ModelError`."""
    try:
        yield
    except DataError:
        raise
    except ModelError as error:
        error.args = (f"{prefix}: {str(error).rstrip('.')}.",)
        raise
    except RecursionError:
        raise ModelError(f"{prefix}: it is too deep.") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise ModelError(f"{prefix}: {str(error).rstrip('.')}.") from None


def quote_name(name: str) -> str:
    """Return a column's name as a formula spells it: in backticks, unless it is an identifier."""
    if name.isidentifier() and not keyword.iskeyword(name) and name not in R_CONSTANTS:
        return name
    return f"`{name.replace('`', '``')}`"


def unquote_name(token: str) -> str:
    return token[1:-1].replace("``", "`") if QUOTED_NAME.fullmatch(token) else token


def is_name(token: str) -> bool:
    """Whether `token` is a column's name, in backticks or not."""
    if QUOTED_NAME.fullmatch(token):
        return True
    if not WORD.fullmatch(token) or NUMBER.fullmatch(token) or token == ".":
        return False
    return all(x == "." or x.isalnum() or f"_{x}".isidentifier() for x in token)


def split_formula(text: str) -> list[str]:
    """Split `text` into tokens. A function call, or an expression in braces, is one token."""
    tokens: list[str] = []
    depth = start = end = 0
    for match in TOKEN.finditer(text):
        token = match[0]
        if token in ("`", "'", '"'):
            raise ModelError(f"a {token} is not closed. {BACKTICKS_HINT}")
        if depth:
            depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
            if not depth:
                tokens.append(text[start : match.end()])
        elif token == "{":
            depth, start = 1, match.start()
        elif token in ("(", "[") and match.start() == end and tokens and _is_word(tokens[-1]):
            depth, start = 1, end - len(tokens.pop())
        else:
            tokens.append(token)
        end = match.end()
    if depth:
        raise ModelError(f"a bracket in {text[start:]!r:.80} is not closed")
    return tokens


def _is_word(token: str) -> bool:
    return is_name(token) and not token.startswith("`")


def parse_expression(text: str) -> ast.expr:
    """Parse one factor as Python, without evaluating it.

    Each name in the tree keeps its spelling, with any dots or backticks, so `ast.unparse` restores
    it. Python's parser sees only aliases, because it would normalise Unicode and reject keywords.
    """
    spellings: dict[str, str] = {}

    def replace_name(match: re.Match[str]) -> str:
        token = match[0]
        if not is_name(token) or token in KEYWORDS or NUMBER.match(token):
            return token
        spellings[alias := f"name{len(spellings)}"] = token
        return f" {alias} "

    try:
        tree = ast.parse(TOKEN.sub(replace_name, text).strip(), mode="eval").body
    except SyntaxError:
        raise ModelError(f"it is not a valid expression. {BACKTICKS_HINT}") from None
    except (ValueError, RecursionError, MemoryError):  # the last is the parser's own stack
        raise ModelError("it is malformed, or too deep") from None
    for node in ast.walk(tree):
        for field in ("id", "arg", "attr"):
            if (alias := getattr(node, field, None)) in spellings:
                setattr(node, field, spellings[alias])
    return tree


def format_factor(text: str, *, is_column: bool) -> str:
    """Return the one token that spells a factor in a formula."""
    if is_column:
        return quote_name(text)
    return text if text.endswith(")") and split_formula(text) == [text] else f"{{{text}}}"
