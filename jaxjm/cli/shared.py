"""What the commands share: their arguments and their messages."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import pyarrow as pa
import typer

from jaxjm.atomic import write_atomically
from jaxjm.errors import ArgumentError, InputError
from jaxjm.files.sources import SELECTOR_SUFFIXES, Files
from jaxjm.files.writing import write_tables

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def file(help_text: str) -> Any:
    return typer.Argument(help=help_text, exists=True, dir_okay=False, show_default=False)


def table(help_text: str) -> Any:
    return typer.Argument(help=help_text, show_default=False)


def option(help_text: str, *names: str) -> Any:
    return typer.Option(*names, help=help_text)


SavedModel = Annotated[Path, file("A saved model (JSON).")]
VisitsFile = Annotated[
    str, table("A row per visit: a file, book.xlsx#sheet, a folder or a quoted pattern.")
]
PatientsFile = Annotated[str | None, table("A row per patient, unless VISITS has it all.")]
Dates = Annotated[str | None, option("day-first or month-first, for dates such as 03/04/2020.")]
Decimal = Annotated[str | None, option("The decimal mark in CSV files: a point or a comma.")]
Device = Annotated[str | None, option("cpu, or gpu for all of them. By default, JAX's choice.")]
Scheduler = Annotated[str | None, option("The address of a Dask scheduler to work through.")]
OutputTable = Annotated[Path | None, option("A .csv or .parquet file.", "--output", "-o")]
Horizons = Annotated[list[str], option("Lengths after the landmark, such as 1,3,5.")]
Landmark = Annotated[str, option("A time, a date, a column of PATIENTS, or last_visit.")]
Progress = Annotated[bool | None, option("By default, long runs show progress.")]


@contextmanager
def reporting_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # as in `| head`; Typer ends quietly
        raise
    except (InputError, OSError) as error:
        notify(f"Error: {error}")
        raise typer.Exit(1) from None


def notify(message: str) -> None:
    typer.echo(message, err=True)


def write(table: pa.Table, output: Path | None) -> None:
    write_tables([table], output, notify)


@contextmanager
def plotting(path: Path) -> Iterator[Any]:
    """Yields axes to draw on, and then saves them."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure(layout="constrained")
    yield figure.subplots()
    with write_atomically(path) as image_file:
        figure.savefig(image_file, format=path.suffix[1:] or "png", dpi=150)


def inputs(dates: str | None, decimal: str | None, *paths: str | None) -> list[Any]:
    return [None if x is None else _parse_files(x, dates=dates, decimal=decimal) for x in paths]


def _parse_files(argument: str, **options: Any) -> Files:
    """`study.xlsx#Visits` selects a sheet, and `study.zip#visits.csv` a member."""
    for option_name, suffixes in SELECTOR_SUFFIXES.items():
        for index in (k for k, character in enumerate(argument) if character == "#"):
            if argument[:index].lower().endswith(suffixes):
                return Files(argument[:index], **options | {option_name: argument[index + 1 :]})
    return Files(argument, **options)


def number_or_name(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def numbers(name: str, lists: list[str] | None) -> list[float] | None:
    text = ",".join(lists or [])
    try:
        return [float(part) for part in text.split(",")] if lists else None
    except ValueError:
        raise ArgumentError(f"{name} must be numbers such as 1,3,5, not {text!r}.") from None


def numbers_or_names(lists: list[str]) -> list[float | str]:
    return [number_or_name(x.strip()) for x in ",".join(lists).split(",")]
