"""Identifies a file's format by its suffix, in any letter case."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from jaxjm.errors import DataError

PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
FORMAT_SUFFIXES = {
    "CSV": (".csv", ".tsv"),
    "Parquet": PARQUET_SUFFIXES,
    "Feather": (".feather", ".arrow", ".ipc"),
    "Excel": EXCEL_SUFFIXES,
    "SAS": (".sas7bdat", ".xpt"),
    "Stata": (".dta",),
    "SPSS": (".sav", ".zsav", ".por"),
}
ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
COMPRESSION_SUFFIXES = (*ARROW_CODECS, ".zip")
EXPORT_HINT = "Export the table as CSV or Parquet."
DATA_FRAME_HINT = "Export the table as CSV or Parquet or, in Python, pass it as a data frame."
# Each entry is a description, its suffixes and a hint.
UNSUPPORTED_FORMATS = (
    ("an R data file", ".rds .rdata .rda .fst .qs", "In R, save the table with write.csv()."),
    ("a JSON file", ".json .jsonl .ndjson", DATA_FRAME_HINT),
    ("an XML or HTML file", ".xml .html .htm", DATA_FRAME_HINT),
    ("an ORC file", ".orc", DATA_FRAME_HINT),
    ("an Avro file", ".avro", DATA_FRAME_HINT),
    ("an Arrow stream", ".arrows", DATA_FRAME_HINT),
    ("an HDF5 or NetCDF file", ".h5 .hdf5 .hdf .nc", DATA_FRAME_HINT),
    ("a NumPy file", ".npy .npz", DATA_FRAME_HINT),
    ("a pickle", ".pkl .pickle .joblib", f"Loading one can run code. {DATA_FRAME_HINT}"),
    ("an SQLite database", ".sqlite .sqlite3", DATA_FRAME_HINT),
    ("a database", ".db .duckdb .mdb .accdb .dbf", DATA_FRAME_HINT),
    ("a MATLAB file", ".mat", EXPORT_HINT),
    ("a JMP file", ".jmp", EXPORT_HINT),
    ("a SAS catalog or CPORT file", ".sas7bcat .cpt .stc", "In SAS, save the table as .sas7bdat."),
    ("an Apple Numbers file", ".numbers", "Export the table as CSV or Excel."),
    ("a document", ".pdf .doc .docx", EXPORT_HINT),
    ("an archive", ".7z .rar .tar .tgz .xz .lz4 .gzip", "Extract it first."),
)


def get_format(path: PurePath) -> str | None:
    """Return a key of `FORMAT_SUFFIXES`, ignoring a compression suffix, or None if it has none."""
    suffix = _get_content_suffix(path)
    return next((name for name, suffixes in FORMAT_SUFFIXES.items() if suffix in suffixes), None)


def require_supported_format(path: PurePath) -> str:
    """Return the format of `path`. A suffix of no known format, such as `.txt`, means CSV."""
    for description, suffixes, hint in UNSUPPORTED_FORMATS:
        if _get_content_suffix(path) in suffixes.split():
            raise DataError(f"{str(path)!r} is {description}, which is not supported. {hint}")
    format_name = get_format(path) or "CSV"
    if format_name != "CSV" and path.suffix.lower() in COMPRESSION_SUFFIXES:
        raise DataError(
            f"{str(path)!r} is a compressed {format_name} file, but only CSV is read compressed. "
            "Extract it first."
        )
    return format_name


@contextmanager
def translate_read_errors(path: Path, *error_types: type[Exception]) -> Iterator[None]:
    """Raise a library's `error_types` as a one-line `DataError` that names `path`."""
    try:
        yield
    except error_types as error:
        lines = str(error).splitlines() or [type(error).__name__]
        cause = next((line for line in lines if "nicode" in line), lines[0]).rstrip(".")
        format_name = get_format(path) or "CSV"
        raise DataError(
            f"Cannot read {str(path)!r}: {cause}. It must be a complete, unencrypted {format_name} "
            "file. Correct its suffix, or export the table again as CSV in UTF-8 or as Parquet."
        ) from None


def _get_content_suffix(path: PurePath) -> str:
    is_compressed = path.suffix.lower() in COMPRESSION_SUFFIXES
    return (PurePath(path.stem) if is_compressed else path).suffix.lower()
