"""The file operations that differ between operating systems, each with a POSIX fallback."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
import sys

_POSIX_ONLY = os.environ.get("MLIR_WEIGHTS_POSIX_ONLY") == "1"
_IS_LINUX = sys.platform == "linux" and not _POSIX_ONLY
_DESCRIPTOR_DIRECTORY = "/proc/self/fd"
_ACL_ATTRIBUTE = "system.posix_acl_access"
_MAX_SYMLINKS = 40


def open_unnamed_file(directory: str, mode: int) -> int | None:
    """Create a file that a killed process does not leave behind. None if unsupported."""
    if _IS_LINUX and os.path.isdir(_DESCRIPTOR_DIRECTORY):
        with contextlib.suppress(OSError):
            return os.open(directory, os.O_TMPFILE | os.O_WRONLY, mode)
    return None


def link_unnamed_file(descriptor: int, path: str) -> None:
    """Give `path` to a file from `open_unnamed_file`."""
    # With `src_dir_fd`, which an absolute path ignores, Python follows the symlink.
    os.link(f"{_DESCRIPTOR_DIRECTORY}/{descriptor}", path, src_dir_fd=descriptor)


def find_descriptor(path: str) -> int | None:
    """The descriptor of this process that `path` names, as `/dev/stdout` names 1."""
    directories = {"/dev/fd", f"/proc/{os.getpid()}/fd"}
    for _ in range(_MAX_SYMLINKS):
        directory, name = os.path.split(path)
        if name.isdecimal() and os.path.realpath(directory) in directories:
            return int(name)
        if not os.path.islink(path):
            break
        path = os.path.join(directory, os.readlink(path))
    return None


def synchronize_file(descriptor: int) -> None:
    """Wait until the file is on stable storage, if its file system can tell."""
    if hasattr(fcntl, "F_FULLFSYNC") and not _POSIX_ONLY:  # macOS's fsync stops at the disk cache.
        with contextlib.suppress(OSError):
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise


def synchronize_directory(directory: str) -> None:
    """Make completed renames durable. A failure is ignored, as they cannot be undone."""
    with contextlib.suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            synchronize_file(descriptor)
        finally:
            os.close(descriptor)


def copy_permissions(path: str, status: os.stat_result, descriptor: int) -> None:
    """Give `descriptor` the owner, group, extended attributes and mode of `path`.

    Only a privileged process can keep another user as the owner. If the group cannot be kept
    either, the new group gets the access that other users had.
    """
    mode = stat.S_IMODE(status.st_mode)
    for owner in (status.st_uid, -1):
        with contextlib.suppress(OSError):
            os.chown(descriptor, owner, status.st_gid)
            break
    if os.fstat(descriptor).st_gid != status.st_gid:
        mode = mode & ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if _IS_LINUX:
        _copy_extended_attributes(path, descriptor)
    if stat.S_IMODE(os.fstat(descriptor).st_mode) != mode:
        os.chmod(descriptor, mode)


def _copy_extended_attributes(path: str, descriptor: int) -> None:
    names = []
    with contextlib.suppress(OSError):
        names = os.listxattr(path)
        os.removexattr(descriptor, _ACL_ATTRIBUTE)  # Inherited from the directory.
    for name in names:
        try:
            os.setxattr(descriptor, name, os.getxattr(path, name))
        except OSError:
            # Without its ACL, the file's group would get the permissions of the ACL's mask.
            if name == _ACL_ATTRIBUTE:
                raise
