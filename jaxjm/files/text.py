"""Opens a text file that may be compressed, zipped or in another encoding than UTF-8."""

import io
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from jaxjm.errors import DataError, listing
from jaxjm.files.formats import (
    ARROW_CODECS,
    FORMAT_SUFFIXES,
    require_supported_format,
    translate_read_errors,
)

UTF8_ENCODINGS = ("utf-8", "utf-8-sig")
ENCODINGS = (*UTF8_ENCODINGS, "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# zipfile raises RuntimeError for a password, and for a compression method that it lacks.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


@dataclass(frozen=True)
class TextSource:
    """The file at `path` or, if that is a zip archive, its `member`."""

    path: Path
    member: str | None = None

    @property
    def compression(self) -> str | None:
        """The name of the codec in Arrow and DuckDB, "zip", or None."""
        suffix = self.path.suffix.lower()
        return "zip" if suffix == ".zip" else ARROW_CODECS.get(suffix)

    @contextmanager
    def open_binary(self) -> Iterator[Any]:
        if self.compression != "zip":
            with pa.input_stream(self.path, compression=self.compression) as stream:
                yield stream
            return
        with (
            translate_read_errors(self.path, *ZIP_ERRORS),
            zipfile.ZipFile(self.path) as archive,
            archive.open(self._select_member(archive.namelist())) as stream,
        ):
            yield stream

    @contextmanager
    def open_text(self, encoding: str, **options: Any) -> Iterator[io.TextIOWrapper]:
        with self.open_binary() as stream, io.TextIOWrapper(stream, encoding, **options) as text:
            yield text

    @contextmanager
    def copy_as_utf8(self, encoding: str) -> Iterator[Any]:
        """Yield a decompressed UTF-8 copy in a temporary file, positioned at its start.

        The operating system deletes the file when it is closed or the process is killed.
        """
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="", prefix="jaxjm-") as copy:
            # A UTF-8 source keeps any invalid bytes, which matter only in columns that are read.
            errors = "surrogateescape" if encoding in UTF8_ENCODINGS else "strict"
            copy.reconfigure(errors=errors)
            with self.open_text(encoding, newline="", errors=errors) as text:
                shutil.copyfileobj(text, copy)
            copy.seek(0)
            yield copy.buffer

    def _select_member(self, names: list[str]) -> str:
        # macOS adds __MACOSX/._name and .DS_Store, which hold no rows.
        names = [x for x in names if not x.endswith("/") and PurePosixPath(x).name[0] != "."]
        matches = [x for x in names if self.member in (None, x, PurePosixPath(x).name)]
        if len(matches) != 1:
            raise DataError(
                f"{str(self.path)!r} holds {len(names)} files ({listing(names, 20)}). Select one "
                f"with Files(path, member=NAME) or, in a command, {self.path.name}#NAME."
            )
        if (format_name := require_supported_format(self.path / matches[0])) != "CSV":
            raise DataError(
                f"{str(self.path)!r} holds the {format_name} file {matches[0]!r}, but only CSV is "
                "read from a zip archive. Extract it first."
            )
        return matches[0]


def detect_encoding(sample: bytes, path: Path) -> str:
    """Return the codec name of `sample`, which is text from the file at `path`."""
    if is_ascii_text(sample):
        return "utf-8"
    import chardet  # slow to import

    result = chardet.detect(
        sample,
        max_bytes=len(sample),
        include_encodings=ENCODINGS,
        no_match_encoding=None,
        compat_names=False,
        prefer_superset=True,
    )
    if result["encoding"] is None:
        raise DataError(
            f"{str(path)!r} is not text in UTF-8, UTF-16 or Windows-1252; its content "
            f"type is {result['mime_type']}. Save it as CSV in UTF-8 or, if it is one of "
            f"{', '.join(FORMAT_SUFFIXES)}, give it that format's suffix."
        )
    return result["encoding"]


def is_ascii_text(block: bytes) -> bool:
    """Whether `block` has nothing to decode. NUL bytes are excluded, since UTF-16 has them."""
    return block.isascii() and b"\0" not in block


def get_open_path(file: IO[bytes]) -> Path:
    """Return a path to an open temporary file, whose `name` on POSIX is a file descriptor."""
    return Path(f"/dev/fd/{file.name}" if isinstance(file.name, int) else file.name)
