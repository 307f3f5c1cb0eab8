"""Outputs appear whole, synced to disk, and with the permissions that a plain write would give."""

import errno
import os
import stat
import struct
from pathlib import Path

import pytest

from jaxjm import atomic
from jaxjm.atomic import write_atomically

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it checks POSIX permissions")

ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


@pytest.fixture(autouse=True, params=["link", "copy"])
def publication_method(request, monkeypatch):
    """`copy` is the method on NFS, macOS and Windows, which lack `O_TMPFILE`."""
    original_open = os.open

    def open_as_on_nfs(path, flags, *arguments, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "Operation not supported")
        return original_open(path, flags, *arguments, **options)

    if request.param == "copy" and hasattr(os, "O_TMPFILE"):
        monkeypatch.setattr(os, "open", open_as_on_nfs)
    original_umask = os.umask(0o022)
    yield
    os.umask(original_umask)


@pytest.fixture
def output(tmp_path):
    return tmp_path / "risks.csv"


@pytest.fixture
def other_group():
    groups = {12345} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("the user belongs to one group")
    return min(groups)


def write_content(path, content=b"new"):
    with write_atomically(path) as file:
        file.write(content)


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def grant_read_access(path, attribute, user_id):
    """Set the ACL `user::rw-, user:USER_ID:r--, group::---, mask::r--, other::---`."""
    entries = [(0x01, 6, -1), (0x02, 4, user_id), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, acl)
    except (AttributeError, OSError):
        pytest.skip("the file system has no POSIX ACLs")
    return acl


def test_a_file_has_no_name_until_it_is_complete(output):
    with write_atomically(output) as file:
        file.write(b"new")
        file.flush()
        assert not list(output.parent.iterdir())
    assert list(output.parent.iterdir()) == [output]
    assert (output.read_bytes(), get_mode(output)) == (b"new", 0o644)


def test_the_file_is_synced_before_the_rename_and_the_directory_after(output, monkeypatch):
    output.write_bytes(b"earlier")
    syncs = []

    def record_sync(descriptor):
        status = os.fstat(descriptor)
        syncs.append((status.st_ino, status.st_size, output.read_bytes()))

    monkeypatch.setattr(os, "fsync", record_sync)
    write_content(output)
    directory_status = output.parent.stat()
    assert syncs == [
        (output.stat().st_ino, 3, b"earlier"),
        (directory_status.st_ino, directory_status.st_size, b"new"),
    ]


@pytest.mark.parametrize(("owner", "name"), [(os, "fsync"), (Path, "replace")])
def test_a_failure_leaves_only_the_earlier_file(output, monkeypatch, owner, name):
    def raise_io_error(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    output.write_bytes(b"earlier")
    monkeypatch.setattr(owner, name, raise_io_error)
    with pytest.raises(OSError, match="Input/output"):
        write_content(output)
    assert [path.read_bytes() for path in output.parent.iterdir()] == [b"earlier"]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_a_replaced_file_keeps_its_group_and_mode(output, other_group, mode):
    output.touch()
    os.chown(output, -1, other_group)
    output.chmod(mode)
    write_content(output)
    assert (output.stat().st_gid, get_mode(output)) == (other_group, mode)


def test_root_preserves_the_owner(output):
    if os.geteuid() != 0:
        pytest.skip("only root can change the owner")
    output.touch()
    os.chown(output, 12345, -1)
    write_content(output)
    assert output.stat().st_uid == 12345


def test_group_access_does_not_pass_to_another_group(output, other_group, monkeypatch):
    def raise_permission_error(*arguments):
        raise PermissionError

    output.touch()
    os.chown(output, -1, other_group)
    output.chmod(0o660)
    monkeypatch.setattr(os, "fchown", raise_permission_error)
    with pytest.warns(UserWarning, match=f"had group {other_group}.*mode 600.*chgrp"):
        write_content(output)
    assert (output.read_bytes(), get_mode(output)) == (b"new", 0o600)


def test_a_new_file_inherits_the_directorys_group_and_acl(output, other_group):
    os.chown(output.parent, -1, other_group)
    output.parent.chmod(0o2770)
    acl = grant_read_access(output.parent, DEFAULT_ACL, 23456)
    write_content(output)
    assert (output.stat().st_gid, os.getxattr(output, ACCESS_ACL)) == (other_group, acl)


def test_a_replaced_file_keeps_its_acl_or_its_lack_of_one(output):
    output.touch()
    (private_output := output.with_name("private.csv")).touch(0o640)
    acl = grant_read_access(output, ACCESS_ACL, 23456)
    grant_read_access(output.parent, DEFAULT_ACL, 34567)
    write_content(output)
    write_content(private_output)
    assert os.getxattr(output, ACCESS_ACL) == acl
    assert ACCESS_ACL not in os.listxattr(private_output)
    assert get_mode(private_output) == 0o640


def test_a_symbolic_link_is_followed(output):
    (link := output.with_name("link.csv")).symlink_to(output)
    write_content(link)
    assert link.is_symlink() and output.read_bytes() == b"new"


def test_a_named_pipe_is_written_directly(output):
    os.mkfifo(output)
    with os.fdopen(os.open(output, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_content(output)
        assert reader.read() == b"new"


def test_an_output_is_written_without_a_proc_file_system(output, monkeypatch):
    monkeypatch.setattr(atomic, "DESCRIPTOR_DIRECTORY", output.parent / "absent")
    write_content(output)
    assert output.read_bytes() == b"new"
