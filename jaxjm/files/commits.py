"""Refuses data files that a Spark job or a table format has not committed, or has since removed."""

import json
import re
from collections.abc import Iterable
from pathlib import Path

from jaxjm.errors import DataError, listing

# By table format: the subdirectory that holds its transaction log.
TRANSACTION_LOGS = {
    "Delta Lake": "_delta_log",
    "Hudi": ".hoodie",
    "Spark streaming": "_spark_metadata",
}
TRANSACTION_ID = re.compile(r"-tid-(\d+)-")


def require_no_transaction_log(directories: Iterable[Path]) -> None:
    """Raise if one of `directories` belongs to a table whose log says which files are current."""
    for directory in dict.fromkeys(map(_get_table_directory, directories)):
        logs = {name: directory / log_name for name, log_name in TRANSACTION_LOGS.items()}
        if directory.name == "data" and any(directory.parent.glob("metadata/*.metadata.json")):
            logs["Iceberg"] = directory.parent / "metadata"
        for format_name, log_path in logs.items():
            if log_path.is_dir():
                raise DataError(
                    f"{str(log_path)!r} is the log of a {format_name} table, whose files may hold "
                    "deleted or uncommitted rows. Read the table with its own reader, and pass "
                    "it as a data frame or export it as Parquet to a new directory."
                )


def require_committed_files(directory: Path, names: list[str], *, is_whole: bool) -> None:
    """Check the files `names` in `directory` against Databricks' commit markers there.

    A job writes `_started_<id>`, then files with `-tid-<id>-` in their names, then
    `_committed_<id>`. If a pattern chose the files (`is_whole=False`), an uncommitted job
    matters only when the pattern matches one of its files.
    """
    selected_ids = {match[1] for match in map(TRANSACTION_ID.search, names) if match}
    for marker in sorted(directory.glob("_started_*")):
        transaction_id = marker.name.removeprefix("_started_")
        is_committed = (directory / f"_committed_{transaction_id}").exists()
        if not is_committed and (is_whole or transaction_id in selected_ids):
            raise DataError(
                f"{str(marker)!r} has no _committed_{transaction_id}, so a Spark job there is "
                "running or has failed. Wait for it or, if it failed, delete that marker and the "
                f"files with tid-{transaction_id} in their names."
            )
    for marker in sorted(directory.glob("_committed_*")):
        if stale_names := sorted(_read_removed_names(marker).intersection(names)):
            raise DataError(
                f"{str(marker)!r} lists {listing(stale_names)} as removed, so their rows are out "
                "of date. Delete those files, or run VACUUM on the directory."
            )


def _read_removed_names(marker: Path) -> set[str]:
    try:
        return set(json.loads(marker.read_bytes() or "{}").get("removed", ()))
    except (ValueError, AttributeError):
        raise DataError(
            f"The commit marker {str(marker)!r} is not a complete JSON object. Wait for the Spark "
            "job or its copy to finish, or export the table to a new directory."
        ) from None


def _get_table_directory(directory: Path) -> Path:
    """Return the nearest of `directory` and its parents that is not a partition like `site=A`."""
    directory = directory.resolve()
    return next(path for path in (directory, *directory.parents) if "=" not in path.name)
