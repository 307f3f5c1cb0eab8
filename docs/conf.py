"""Sphinx's settings. Its source folder is the repository's root, so that links work in both."""

import importlib
import inspect
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from sphinx.application import Sphinx
from sphinx.ext import napoleon

import jaxjm
from jaxjm.cli import app as command_line

project, release = "jaxjm", jaxjm.__version__
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
exclude_patterns = [".*", "site"]
extensions = ["myst_parser", "sphinx.ext.autodoc"]
nitpicky = True
myst_heading_anchors = 3

default_role = "literal"  # docstrings mark code as Markdown does
autodoc_typehints = "none"
autodoc_docstring_signature = False
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False  # an abstract class's are for contributors
add_module_names = False
toc_object_entries_show_parents = "hide"
maximum_signature_line_length = 90

html_theme = "furo"
html_title = f"jaxjm {release}"
html_static_path = html_css_files = ["style.css"]
html_copy_source = html_show_copyright = False

# A name stands in the first section that has the start of its module's name.
SECTIONS = {
    "Models and fits": ("model", "predictor", "fit", "posterior", "comparison", "side_by_side"),
    "Parts of a model": ("specification",),
    "Integration rules": ("kernels",),
    "Errors": ("errors",),
    "Results, files and arrays": (),
}
# The other classes are records, whose methods are the library's own business.
WITH_METHODS = {
    "JointModel": "",
    "Predictor": "object",
    "Fit": "Predictor, Inspectable",
    "Posterior": "Predictor, Inspectable",
    "Validation": "",
    "Benchmark": "",
    "LogLikelihood": "",
}


def public(module: str) -> dict[str, Any]:
    found = importlib.import_module(module)
    named = {name: getattr(found, name) for name in found.__all__}
    return {name: x for name, x in named.items() if not inspect.ismodule(x)}


def entry(module: str, name: str, x: Any) -> str:
    lines = [f".. currentmodule:: {module}"]
    if inspect.isfunction(x):
        lines.append(f".. autofunction:: {name}")
    elif not inspect.isclass(x):
        lines += [f".. py:data:: {name}", "", f"   A `{type(x).__name__}`."]
    elif module == "jaxjm" and name in WITH_METHODS:
        # Users get these from other calls, and never from their constructors.
        lines.append(f".. autoclass:: {name}{'' if name == 'JointModel' else '()'}")
        lines += ["   :members:", "   :undoc-members:", "   :exclude-members: estimation, sampling"]
        lines += [f"   :inherited-members: {WITH_METHODS[name]}"] * bool(WITH_METHODS[name])
    else:
        lines.append(f".. autoclass:: {name}{'()' if issubclass(x, Exception) else ''}")
    return "\n".join(["```{eval-rst}", *lines, "```"])


def api() -> Iterator[str]:
    left = public("jaxjm")
    for title, modules in SECTIONS.items():
        yield f"## {title}"
        for module in modules or [None]:
            for name in [x for x in left if module in (None, left[x].__module__.split(".")[1])]:
                yield entry("jaxjm", name, left.pop(name))
    for module in ("jaxjm.plots", "jaxjm.kernels"):
        yield f"## `{module}`\n\n{importlib.import_module(module).__doc__}"
        for name, x in public(module).items():
            if getattr(jaxjm, name, None) is not x:  # the rules stand above
                yield entry(module, name, x)


def commands() -> Iterator[str]:
    for name, command in typer.main.get_command(command_line).commands.items():
        usage, rows = ["jaxjm", name], ["| Argument | Default | Meaning |", "|---|---|---|"]
        for x in command.params:
            if x.param_type_name == "argument":
                names = [x.name.upper()]
                usage.append(names[0] if x.required else f"[{names[0]}]")
            else:
                names = [*x.opts, *x.secondary_opts]
                usage += [names[0], x.name.upper()] * x.required
            is_blank = x.default is None or x.default is False
            default = "required" if x.required else "" if is_blank else f"`{x.default}`"
            meaning = re.sub(r"--[\w-]+", r"`\g<0>`", x.help)  # or Sphinx would make it a dash
            rows.append(f"| {', '.join(f'`{own}`' for own in names)} | {default} | {meaning} |")
        yield f"## `jaxjm {name}`\n\n{command.help}"
        yield f"```text\n{' '.join(usage)} [OPTIONS]\n```"
        yield "\n".join(rows)


def navigation(readme: str) -> Iterator[str]:
    """From the README's table of pages, in which a row in bold starts a part."""
    for title, rows in re.findall(r"^\| \*\*(.+)\*\*.*\n((?:\| \[.*\n)+)", readme, re.MULTILINE):
        pages = re.findall(r"^\| \[(.+?)\]\((.+?)\)", rows, re.MULTILINE)
        entries = "\n".join(f"{name} <{path}>" for name, path in pages)
        yield f"```{{toctree}}\n:hidden:\n:caption: {title}\n\n{entries}\n```"


def generate(app: Sphinx, page: str, source: list[str]) -> None:
    added = {root_doc: navigation(source[0]), "docs/api": api(), "docs/commands": commands()}
    source[0] = "\n\n".join([source[0], *added.get(page, [])])


def read_sections(app: Sphinx, kind: str, name: str, x: Any, options: Any, lines: Any) -> None:
    """Left to itself, Napoleon reads a property's or a result's text up to a colon as a type."""
    if lines and lines[0].startswith(f"{name.split('.')[-1]}("):
        lines.clear()  # what a dataclass makes up for a missing docstring
    settings = napoleon.Config(
        napoleon_use_param=False, napoleon_use_ivar=True, napoleon_custom_sections=["Returns"]
    )
    lines[:] = napoleon.GoogleDocstring(lines, settings, what="function").lines()


def hide_made_defaults(app: Sphinx, *about: Any) -> tuple[str | None, str | None]:
    """A default such as <factory> is not Python, and Sphinx would then split at every comma."""
    *_, signature, result = about
    return signature and re.sub(r"=<[^>]*>", "=...", signature), result


def add_index(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app: Sphinx) -> None:
    app.connect("source-read", generate)
    app.connect("autodoc-process-docstring", read_sections)
    app.connect("autodoc-process-signature", hide_made_defaults)
    app.connect("build-finished", add_index)
