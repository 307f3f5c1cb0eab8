"""Atomic file writes that leave no partial file, even if the process is killed."""

import os
import secrets
import shutil
import stat
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

DESCRIPTOR_DIRECTORY = Path("/proc/self/fd")
ACL_ATTRIBUTES = {"system.posix_acl_access", "system.nfs4_acl"}


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yield a binary file that is synced and renamed to `path` if the block succeeds.

    The file has no name during the block, so the operating system frees it however the process
    ends. It is created in the directory of `path`, and inherits that directory's group and ACL
    as any new file does. If `path` exists, its permissions are preserved.
    """
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        with path.open("wb") as stream:
            yield stream
        return
    target = path.resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"Cannot write {str(path)!r}: its directory does not exist.")
    linkable_file = _open_linkable_file(target.parent)
    publish_file = _link_file if linkable_file else _copy_file
    temporary_path = target.with_name(f".jaxjm-{secrets.token_hex(8)}")
    with linkable_file or tempfile.TemporaryFile(dir=target.parent) as file:
        yield file
        try:
            publish_file(file, temporary_path, target)
            temporary_path.replace(target)
        finally:
            temporary_path.unlink(missing_ok=True)
    _sync_directory(target.parent)


def _open_linkable_file(directory: Path) -> IO[bytes] | None:
    """Open an unnamed file that can be linked later, or return None without `O_TMPFILE` support.

    Only Linux has it, and not on NFS or SMB. `tempfile` passes `O_EXCL`, which forbids the link.
    """
    if hasattr(os, "O_TMPFILE") and DESCRIPTOR_DIRECTORY.is_dir():
        with suppress(OSError):
            return os.fdopen(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _link_file(file: IO[bytes], temporary_path: Path, target: Path) -> None:
    _finalize_file(file, target)
    # With `src_dir_fd`, Python calls linkat, which follows the symbolic link to the open file.
    os.link(DESCRIPTOR_DIRECTORY / str(file.fileno()), temporary_path, src_dir_fd=file.fileno())


def _copy_file(file: IO[bytes], temporary_path: Path, target: Path) -> None:
    # `target` may be private, so its replacement is private until it has the same permissions.
    opener = partial(os.open, mode=0o600 if target.exists() else 0o666)
    with open(temporary_path, "xb", opener=opener) as copy:
        file.seek(0)
        shutil.copyfileobj(file, copy)
        _finalize_file(copy, target)


def _finalize_file(file: IO[bytes], target: Path) -> None:
    """Give `file` the permissions of an existing `target`, and sync it to disk."""
    file.flush()
    if os.name == "posix" and target.exists():
        _copy_permissions(target, file.fileno())
    os.fsync(file.fileno())


def _copy_permissions(source: Path, descriptor: int) -> None:
    """Copy the group, ACL and mode of `source`, and its owner if the process may."""
    status = source.stat()
    mode = stat.S_IMODE(status.st_mode)
    with suppress(OSError):  # the result is checked below
        os.fchown(descriptor, -1, status.st_gid)
    _copy_acl(source, descriptor)
    other_bits_for_group = (mode & stat.S_IRWXO) << 3
    excess_bits = mode & stat.S_IRWXG & ~other_bits_for_group
    if excess_bits and os.fstat(descriptor).st_gid != status.st_gid:
        mode &= ~excess_bits  # they would grant access to a different group
        warnings.warn(
            f"{str(source)!r} had group {status.st_gid}, which this user cannot assign, so the "
            f"new file has mode {mode:o} and no access for that group. To restore it, run chgrp "
            "and chmod as a member of the group.",
            stacklevel=1,
        )
    os.fchmod(descriptor, mode)
    with suppress(OSError):  # only root can change the owner
        os.fchown(descriptor, status.st_uid, -1)


def _copy_acl(source: Path, descriptor: int) -> None:
    source_names = _list_acl_attributes(source)
    for name in _list_acl_attributes(descriptor) - source_names:  # inherited from the directory
        os.removexattr(descriptor, name)
    for name in source_names:
        os.setxattr(descriptor, name, os.getxattr(source, name))


def _list_acl_attributes(file: Path | int) -> set[str]:
    if hasattr(os, "listxattr"):  # only on Linux
        with suppress(OSError):  # the file system has no extended attributes
            return ACL_ATTRIBUTES.intersection(os.listxattr(file))
    return set()


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. Windows, and a directory without read permission, do not allow it."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
