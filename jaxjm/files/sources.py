"""Which files hold a table: one, those in a folder, or those that match a pattern."""

import glob
import os
import re
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from jaxjm.errors import ArgumentError, DataError, listing
from jaxjm.files.commits import require_committed_files, require_no_transaction_log
from jaxjm.files.formats import EXCEL_SUFFIXES, PARQUET_SUFFIXES, get_format

TEXT_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
DATE_ORDERS, DECIMAL_MARKS = ("day-first", "month-first"), (".", ",")
NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
# By option of `Files`: the suffixes of the files from which it selects a table.
SELECTOR_SUFFIXES = {"sheet": EXCEL_SUFFIXES, "member": (".zip",)}


@dataclass(frozen=True)
class Files:
    """A table in CSV, Parquet, Feather, Excel, SAS, Stata or SPSS files.

    Without options, a plain path does as well.

    Args:
        path: A file, a folder, or a pattern such as `"visits/*.csv"`.
        dates: `"day-first"` or `"month-first"`, for dates such as 03/04/2020.
        decimal: The decimal mark, `"."` or `","`. The other may then mark thousands.
        sheet: The name of the sheet to read from an Excel workbook.
        member: The name of the file to read from a zip archive.
    """

    path: str | os.PathLike[str]
    _: KW_ONLY
    dates: str | None = None
    decimal: str | None = None
    sheet: str | None = None
    member: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike):
            raise ArgumentError(f"Files takes one path, not a {type(self.path).__name__}.")
        for name, choices in (("dates", DATE_ORDERS), ("decimal", DECIMAL_MARKS)):
            if (given := getattr(self, name)) not in (None, *choices):
                raise ArgumentError(f"{name} must be one of {listing(choices)}, not {given!r:.80}.")
        for name in SELECTOR_SUFFIXES:
            if not isinstance(selector := getattr(self, name), str | None):
                raise ArgumentError(f"{name} must be a name, not {selector!r:.80}.")

    def __str__(self) -> str:
        return os.fspath(self.path)

    @property
    def matches(self) -> list[Path]:
        """In order of name. Hidden files, and markers such as _SUCCESS, hold no rows."""
        return self._select_data_files(self._list_entries())

    @property
    def paths(self) -> list[Path]:
        """The matches, if they can all be read."""
        entries = self._list_entries()
        found = self._select_data_files(entries)
        if not self._root.is_file():
            self._require_committed(entries, found)
        if not found:
            raise DataError(f"There is no file at {str(self)!r}. Check the path.")
        for path in found:
            if not path.is_file():
                raise DataError(f"{str(path)!r} is not a regular file. Save the data as one first.")
        self._require_tables(found)
        for name, suffixes in SELECTOR_SUFFIXES.items():
            if getattr(self, name) and not any(x.suffix.lower() in suffixes for x in found):
                raise ArgumentError(
                    f"{name} applies to {suffixes[0]} files, but {str(self)!r} has none. Omit it."
                )
        return found

    def folder_values(self, path: Path) -> dict[str, str | None]:
        """The columns that a partitioned export keeps in its subfolders' names, such as site=A."""
        pairs = (name.split("=", 1) for name in self._subfolders(path) if "=" in name)
        return {name: None if x == NO_VALUE else unquote(x) for name, x in pairs}

    @property
    def _root(self) -> Path:
        return Path(self.path).expanduser()

    def _subfolders(self, path: Path) -> tuple[str, ...]:
        """Those on the way to a file, below the ones that were named."""
        named = takewhile(
            lambda pair: pair[0] == pair[1], zip(self._root.parts, path.parts, strict=False)
        )
        return path.parts[len(list(named)) : -1]

    def _list_entries(self) -> list[Path]:
        """Return the files and directories that `path` names, in order of name."""
        if (root := self._root).exists() and not root.is_dir():
            return [root]
        pattern = f"{glob.escape(str(root))}/**" if root.is_dir() else str(root)
        return sorted(map(Path, set(glob.glob(pattern, recursive=True))))  # noqa: PTH207

    def _select_data_files(self, entries: list[Path]) -> list[Path]:
        return [x for x in entries if not x.is_dir() and (x == self._root or not _is_marker(x))]

    def _require_committed(self, entries: list[Path], data_files: list[Path]) -> None:
        is_whole = self._root.is_dir()
        names_by_directory = defaultdict[Path, list[str]](list)
        names_by_directory.update((x, []) for x in entries if is_whole and x.is_dir())
        for path in data_files:
            names_by_directory[path.parent].append(path.name)
        require_no_transaction_log(names_by_directory)
        for directory, names in names_by_directory.items():
            require_committed_files(directory, names, is_whole=is_whole)
            if "_temporary" in self._subfolders(directory / "*"):
                raise DataError(
                    f"{str(self)!r} takes in '_temporary', so a Spark job there is running or has "
                    "failed. Run it to completion or, if the other files hold every row, choose "
                    "them by a pattern, such as 'visits/*.parquet'."
                )

    def _require_tables(self, found: list[Path]) -> None:
        """A subfolder such as _backup may have old rows."""
        others = [x for path in found for x in self._subfolders(path) if re.fullmatch("_[^=]*", x)]
        if self._root.is_dir():
            others += [x.name for x in found if not get_format(x) and x.suffix.lower() != ".zip"]
        if others:
            raise DataError(
                f"{str(self)!r} takes in {listing(dict.fromkeys(others))}, which may not be part "
                "of the table. Choose its files by a pattern, such as 'visits/*.csv'."
            )


def as_files(given: Any) -> Files | None:
    """None for whatever is not a path."""
    if isinstance(given, str | os.PathLike):
        return Files(given)
    return given if isinstance(given, Files) else None


def all_files(visits: Any, patients: Any) -> list[Files]:
    """The visits' and any patients table's, or an empty list unless each is in files."""
    found = [as_files(table) for table in ([visits] if patients is None else [visits, patients])]
    return [files for files in found if files] if all(found) else []


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES


def _is_marker(path: Path) -> bool:
    """What Spark and Dask write beside the data, and the lock file of an open Excel workbook."""
    return bool(re.match(r"_(SUCCESS|(common_)?metadata$|started_|committed_)|~\$", path.name))
