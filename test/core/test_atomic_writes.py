"""Atomicity, durability and permissions when a save replaces a file."""

import errno
import io
import os
import signal
import stat
import struct

import pytest

import mlir_weights as mw
from checkpoint_support import linux_only
from mlir_weights._io.writing import open_atomic
from support import bf16, run_python

ACL = "system.posix_acl_access"


def encode_acl(user):
    """Linux's encoding of `user::rw-, user:USER:r--, group::---, mask::r--, other::---`."""
    entries = [(1, 6, -1), (2, 4, user), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def write_new_contents(*destinations):
    with open_atomic(*destinations) as writers:
        for write in writers:
            write(b"new")


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def paths(tmp_path):
    for name in "ab":
        (tmp_path / name).write_bytes(b"old")
    return tmp_path / "a", tmp_path / "b"


def test_replacement_is_synchronized_before_the_rename(paths, monkeypatch):
    events = []

    def record_fsync(descriptor):
        status = os.fstat(descriptor)
        subject = "directory" if stat.S_ISDIR(status.st_mode) else status.st_size
        events.append((subject, paths[0].read_bytes()))

    monkeypatch.setattr("mlir_weights._io.platform._POSIX_ONLY", True)
    monkeypatch.setattr(os, "fsync", record_fsync)
    write_new_contents(paths[0].with_name("absent"))
    assert events == []
    write_new_contents(paths[0])
    assert events == [(3, b"old"), ("directory", b"new")]


def test_failed_fsync_keeps_the_old_file(paths, monkeypatch):
    def raise_io_error(_):
        raise OSError(errno.EIO, "I/O error")

    monkeypatch.setattr("mlir_weights._io.platform._POSIX_ONLY", True)
    monkeypatch.setattr(os, "fsync", raise_io_error)
    with pytest.raises(OSError, match="I/O error: .*/a"):
        write_new_contents(*paths)
    assert read_directory(paths[0].parent) == {"a": b"old", "b": b"old"}


def test_owner_group_and_mode_are_kept(paths):
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getgroups()[-1])
    os.chown(paths[0], *owner)
    paths[0].chmod(0o640)
    mw.save_checkpoint({"w": bf16([1])}, paths[0])
    status = paths[0].stat()
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o640)


@linux_only
def test_acl_is_kept_and_not_inherited(paths):
    os.setxattr(paths[0], ACL, encode_acl(1234))
    os.setxattr(paths[0], "user.origin", b"trained")
    os.setxattr(paths[0].parent, "system.posix_acl_default", encode_acl(999))
    modes = [path.stat().st_mode for path in paths]
    write_new_contents(*paths)
    assert os.getxattr(paths[0], ACL) == encode_acl(1234)
    assert os.getxattr(paths[0], "user.origin") == b"trained"
    assert ACL not in os.listxattr(paths[1])
    assert [path.stat().st_mode for path in paths] == modes


@pytest.mark.parametrize(("rename_count", "expected"), [(1, b"old"), (2, b"new")])
def test_sigint_after_a_rename_leaves_a_matching_pair(paths, monkeypatch, rename_count, expected):
    replace, targets = os.replace, []

    def replace_and_interrupt(source, target):
        replace(source, target)
        targets.append(target)
        if len(targets) == rename_count:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(os, "replace", replace_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_new_contents(*paths)
    assert read_directory(paths[0].parent) == {"a": expected, "b": expected}


@pytest.mark.parametrize("first_name", ["a", "absent"])
def test_failed_second_rename_undoes_the_first(paths, first_name):
    def write_while_a_directory_appears():
        with open_atomic(paths[0].with_name(first_name), paths[1]) as writers:
            writers[0](b"new")
            paths[1].unlink()
            paths[1].mkdir()

    with pytest.raises(IsADirectoryError, match="/b'$"):
        write_while_a_directory_appears()
    paths[1].rmdir()
    assert read_directory(paths[0].parent) == {"a": b"old"}


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "link"])
def test_descriptor_path_appends(tmp_path, name):
    (tmp_path / "log").write_bytes(b"log\n")
    (tmp_path / "link").symlink_to("/dev/stdout")
    mw.save_checkpoint({"w": bf16([1])}, tmp_path / "expected")
    code = """
        import os
        os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND), 1)
        mw.save_checkpoint({"w": bf16([1])}, sys.argv[1])
    """
    run_python(code, name, cwd=tmp_path)
    assert (tmp_path / "log").read_bytes() == b"log\n" + (tmp_path / "expected").read_bytes()


def test_partial_writes_are_completed():
    class OneByteFile(io.BytesIO):
        def write(self, data):
            return super().write(data[:1])

    write_new_contents(file := OneByteFile())
    assert file.getvalue() == b"new"
