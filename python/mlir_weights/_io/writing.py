"""Output that replaces files completely, or not at all."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import BinaryIO

from .._types import StrPath
from . import platform

type Data = bytes | bytearray | memoryview
type Write = Callable[[Data], object]
type Destination = StrPath | BinaryIO

# Called with the size of each write.
on_progress: ContextVar[Callable[[int], None] | None] = ContextVar("on_progress", default=None)

# Signal handlers and `on_progress` run between writes of at most this size.
_MAX_WRITE_SIZE = 64 << 20
# Small tensors are joined into writes of this size, which take a quarter of the time.
_BUFFER_SIZE = 1 << 20


@contextlib.contextmanager
def _attach_filename(path: str) -> Iterator[None]:
    """Report an `OSError` against `path`, and not against a temporary file."""
    try:
        yield
    except OSError as error:
        if not error.errno:
            raise
        raise OSError(error.errno, error.strerror, path) from None


def _create_writer(file: BinaryIO, path: str) -> Write:
    report_progress = on_progress.get()

    def write(data: Data) -> None:
        try:
            with memoryview(data) as view:
                offset = 0
                while offset < len(view):
                    size = min(len(view) - offset, _MAX_WRITE_SIZE)
                    # An unbuffered file may accept only a part.
                    size = file.write(view[offset : offset + size]) or size
                    offset += size
                    if report_progress:
                        report_progress(size)
        except OSError:
            with _attach_filename(path):
                raise

    return write


def _close_quietly(file: BinaryIO) -> None:
    """Errors were reported by the flush, or would hide the one that is propagating."""
    with contextlib.suppress(OSError):
        file.close()


def _remove_quietly(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


class _Replacement:
    """A temporary file beside `path`, to be renamed to it. `cleanup` removes what is left."""

    def __init__(
        self, path: str, old_status: os.stat_result | None, cleanup: contextlib.ExitStack
    ) -> None:
        if old_status and not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
        self.path = path
        self.has_old_file = old_status is not None
        self.target_path = os.path.realpath(path)
        self.directory = os.path.dirname(self.target_path)
        stem = os.path.join(self.directory, f".mlir-weights-{os.urandom(6).hex()}")
        self.temporary_path, self.backup_path = f"{stem}.tmp", f"{stem}.old"
        cleanup.callback(_remove_quietly, self.temporary_path)
        self._cleanup = cleanup

        mode = 0o600 if old_status else 0o666
        descriptor = platform.open_unnamed_file(self.directory, mode)
        self._is_unnamed = descriptor is not None
        if descriptor is None:
            descriptor = os.open(self.temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        self.file = open(descriptor, "wb", _BUFFER_SIZE)  # noqa: SIM115 - closed by `cleanup`
        cleanup.callback(_close_quietly, self.file)
        if old_status:
            platform.copy_permissions(self.target_path, old_status, descriptor)

    def finish_writing(self, *, durable: bool) -> None:
        if durable:
            platform.synchronize_file(self.file.fileno())
        os.close(os.dup(self.file.fileno()))  # A network file system reports errors here.

    def link_temporary_file(self) -> None:
        if self._is_unnamed:
            platform.link_unnamed_file(self.file.fileno(), self.temporary_path)

    def link_backup_file(self) -> None:
        """Keep the old file for `undo_rename`, if the file system has hard links."""
        self._cleanup.callback(_remove_quietly, self.backup_path)
        with contextlib.suppress(OSError):
            os.link(self.target_path, self.backup_path)

    def is_renamed(self) -> bool:
        return not os.path.lexists(self.temporary_path)

    def undo_rename(self) -> None:
        with contextlib.suppress(OSError):
            if self.has_old_file:
                os.rename(self.backup_path, self.target_path)
            else:
                os.unlink(self.target_path)


def _rename_all(replacements: Sequence[_Replacement]) -> None:
    """Rename every temporary file, or none."""
    for replacement in replacements[:-1]:
        replacement.link_backup_file()
    sources = [replacement.temporary_path for replacement in replacements]
    targets = [replacement.target_path for replacement in replacements]
    try:
        # No bytecode runs between these renames, so no Python signal handler does.
        list(map(os.replace, sources, targets))
    except BaseException:
        renamed = [replacement for replacement in replacements if replacement.is_renamed()]
        if len(renamed) == len(replacements):
            raise
        for replacement in renamed:
            replacement.undo_rename()
        with _attach_filename(replacements[len(renamed)].path):
            raise


def _commit(replacements: Sequence[_Replacement]) -> None:
    # A crash can lose data only where a file is replaced.
    durable = any(replacement.has_old_file for replacement in replacements)
    for replacement in replacements:
        with _attach_filename(replacement.path):
            replacement.finish_writing(durable=durable)
    for replacement in replacements:
        with _attach_filename(replacement.path):
            replacement.link_temporary_file()
    _rename_all(replacements)
    # Remove the backups now, as a signal could interrupt the final cleanup.
    for replacement in replacements[:-1]:
        _remove_quietly(replacement.backup_path)
    if durable:
        for directory in {replacement.directory for replacement in replacements}:
            platform.synchronize_directory(directory)


def _open_path(
    path: str, replacements: list[_Replacement], cleanup: contextlib.ExitStack
) -> BinaryIO:
    """Open a descriptor, pipe or device directly. Anything else is added to `replacements`."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        status = None
    descriptor = platform.find_descriptor(path)
    if descriptor is None and (status is None or stat.S_ISREG(status.st_mode)):
        replacements.append(_Replacement(path, status, cleanup))
        return replacements[-1].file
    # A duplicate keeps the offset and the append mode that the shell set.
    file = open(path if descriptor is None else os.dup(descriptor), "wb")  # noqa: SIM115
    cleanup.callback(_close_quietly, file)
    return file


@contextlib.contextmanager
def open_atomic(*destinations: Destination) -> Iterator[list[Write]]:
    """Yield a write function for each destination. No file is replaced until all are complete."""
    with contextlib.ExitStack() as cleanup:
        replacements: list[_Replacement] = []
        outputs: list[tuple[BinaryIO, str]] = []
        for destination in destinations:
            if isinstance(destination, str | os.PathLike):
                with _attach_filename(path := os.fspath(destination)):
                    outputs.append((_open_path(path, replacements, cleanup), path))
            elif hasattr(destination, "write"):
                outputs.append((destination, "-"))
            else:
                raise TypeError(f"expected a path to write to, got {destination!r:.80}")
        yield [_create_writer(file, path) for file, path in outputs]
        for file, path in outputs:
            with _attach_filename(path):
                file.flush()
        _commit(replacements)
