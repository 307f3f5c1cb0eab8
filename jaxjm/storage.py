"""Model files: TOML with a specification, and versioned JSON that adds all that was learnt."""

import re
from codecs import BOM_UTF8
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec

from jaxjm.design.memory import Learnt
from jaxjm.design.migration import migrate_formulas
from jaxjm.design.training import MAX_LEVELS
from jaxjm.errors import ModelError
from jaxjm.fitting.result import Estimation, Trouble
from jaxjm.sampling.result import Sampling
from jaxjm.specification.joint import Specification
from jaxjm.specification.parts import are_labels

FORMAT = "jaxjm-model"
VERSION = 4  # 1 to 3 lack only optional fields, and their formulas are migrated
CHOICES = ("baseline", "random_effects", "family", "serial")
MAX_JSON_BYTES, MAX_TOML_BYTES = 2**31, 2**20
CHUNK_BYTES = 2**20
MAX_DEPTH = 10  # a model's parameters have six levels
# The TOML parser's time and memory grow with the square of a key's parts. A model's have five.
LONG_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){100}""")


class _Header(msgspec.Struct):
    format: str
    version: int


class SavedModel(_Header, forbid_unknown_fields=True, omit_defaults=True):
    model: Specification
    learnt: Learnt
    parameters: dict[str, Any]
    estimation: Estimation | None = None
    sampling: Sampling | None = None

    def __post_init__(self) -> None:
        if self.estimation and self.sampling:
            raise ModelError("it holds both a fit and a posterior")
        if not _is_shallow(self.parameters, MAX_DEPTH):
            raise ModelError("its parameters are nested too deeply")
        if (self.learnt.follow_up or 0) < 0:
            raise ModelError("its follow_up is negative")
        for name, levels in self.learnt.levels.items():
            if not 1 <= len(levels) <= MAX_LEVELS or not are_labels(levels):
                raise ModelError(
                    f"the levels of {name!r:.80} must be 1 to {MAX_LEVELS} distinct labels, all "
                    "text or all numbers"
                )


def encode(
    model: Specification,
    learnt: Learnt,
    parameters: dict[str, Any],
    estimation: Estimation | None,
    sampling: Sampling | None,
) -> bytes:
    estimation = estimation and _remove_patient_ids(estimation)
    sampling = sampling and _remove_patient_ids(sampling)
    saved = SavedModel(FORMAT, VERSION, model, learnt, parameters, estimation, sampling)
    content = msgspec.json.format(msgspec.json.encode(saved)) + b"\n"
    _check_size("The model's file", len(content), MAX_JSON_BYTES, "Use fewer draws or parameters.")
    return content


def read(path: str | PathLike[str]) -> SavedModel:
    content = _content(Path(path), MAX_JSON_BYTES)
    try:
        header = msgspec.json.decode(content, type=_Header)
        if header.format == FORMAT and 1 <= header.version <= VERSION:
            saved = msgspec.json.decode(content, type=SavedModel)
            return migrate_formulas(saved) if header.version <= 3 else saved
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ModelError(
            f"{str(path)!r} is not a whole jaxjm model file: {error}. Save or copy it again."
        ) from None
    if header.format == FORMAT and header.version > VERSION:
        raise ModelError(
            f"{str(path)!r} has format version {header.version}, and this release reads up to "
            f"{VERSION}. Upgrade jaxjm."
        )
    raise ModelError(
        f"{str(path)!r} is not a jaxjm model file: its format is {header.format!r}, "
        f"version {header.version}."
    )


def read_toml(path: str | PathLike[str]) -> Specification:
    content = _content(Path(path), MAX_TOML_BYTES)
    try:
        if LONG_KEY.search(text := content.decode()):
            raise ModelError("a key has too many dots")
        return msgspec.convert(_spelt_out(msgspec.toml.decode(text)), Specification)
    except (msgspec.DecodeError, ValueError, OverflowError, RecursionError) as error:
        raise ModelError(
            f"{str(path)!r} is not a valid TOML model: {str(error).rstrip('.')}."
        ) from None


def _remove_patient_ids(result: Any) -> Any:
    """Return an `Estimation` or a `Sampling` whose troubles name no patient."""
    troubles = [Trouble(trouble.kind, trouble.message) for trouble in result.troubles]
    return msgspec.structs.replace(result, troubles=troubles)


def _is_shallow(part: Any, depth: int) -> bool:
    if not isinstance(part, dict | list):
        return True
    inner = part.values() if isinstance(part, dict) else part
    return depth > 0 and all(_is_shallow(x, depth - 1) for x in inner)


def _content(path: Path, most: int) -> bytearray:
    """Of a file, or of a pipe, whose size shows only as it is read."""
    path = path.expanduser()
    subject, remedy, size = repr(str(path)), "Give the path of a model file.", path.stat().st_size
    if not path.is_file() and not path.is_fifo():
        raise ModelError(f"{subject} is a folder or a device. {remedy}")
    _check_size(subject, size, most, remedy)
    content = bytearray()
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            content += chunk
            _check_size(subject, len(content), most, remedy)
    return content[len(BOM_UTF8) :] if content.startswith(BOM_UTF8) else content


def _check_size(subject: str, size: int, most: int, remedy: str) -> None:
    if size > most:
        raise ModelError(f"{subject} is past the limit of {most // 2**20:,} MiB. {remedy}")


def _spelt_out(stated: Any) -> Any:
    """`baseline = "weibull"` is short for `baseline = {type = "weibull"}`."""
    if not isinstance(stated, dict):
        return stated
    return {
        key: {"type": x} if key in CHOICES and isinstance(x, str) else _spelt_out(x)
        for key, x in stated.items()
    }
