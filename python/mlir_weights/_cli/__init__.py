"""The `mlir-weights` command."""

from __future__ import annotations

import os
import signal
import sys
import warnings
from collections.abc import Sequence

from ._arguments import build_parser
from ._terminal import print_diagnostic, show_progress


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # Unwinding removes the temporary files.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    progress = show_progress(
        arguments.command, writes_stdout=getattr(arguments, "output", None) == "-"
    )
    try:
        with warnings.catch_warnings(record=True) as caught, progress:
            status: int = arguments.run(arguments) or 0
            sys.stdout.flush()
    except KeyboardInterrupt:
        print_diagnostic("error", "interrupted")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Nothing more to flush.
        return 128 + signal.SIGPIPE
    except Exception as error:
        print_diagnostic("error", _describe_error(error))
        return int(arguments.error_status)
    for warning in caught:
        print_diagnostic("warning", str(warning.message))
    return status


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or ("out of memory" if isinstance(error, MemoryError) else repr(error))
