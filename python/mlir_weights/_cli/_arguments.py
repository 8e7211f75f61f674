"""The command line's grammar."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable
from typing import Any, NoReturn

from . import _reports, _subcommands
from ._terminal import print_diagnostic

_BINDINGS_OPTION: dict[str, Any] = {
    "metavar": "PACKAGE",
    "help": "the MLIR bindings to use, such as torch_mlir (default: the first installed)",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        print_diagnostic("error", f"{message} (see `{self.prog} --help`)")
        self.exit(2)


def _parse_rename(text: str) -> tuple[re.Pattern[str], str]:
    pattern, separator, replacement = text.rpartition("=")
    try:
        if not separator:
            raise re.error("expected PATTERN=REPLACEMENT")
        re.sub(pattern, replacement, "")
    except (re.error, IndexError) as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    return re.compile(pattern), replacement


def _parse_tolerance(text: str) -> float:
    try:
        if (value := float(text)) >= 0:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 up, got {text!r}")


def _add_output(command: argparse.ArgumentParser, *, is_module: bool = True) -> None:
    command.add_argument("-o", dest="output", default="-", metavar="OUT", help="default: -")
    if is_module:
        command.add_argument(
            "--emit-bytecode", action="store_true", help="implied by an OUT of *.mlirbc"
        )


def _add_conversion(command: argparse.ArgumentParser) -> None:
    command.add_argument("checkpoint", metavar="CHECKPOINT")
    command.add_argument(
        "--dtype", help="convert floats, and dequantize, to this type, such as bf16"
    )
    command.add_argument(
        "--overflow",
        choices=("raise", "saturate", "ieee"),
        default="raise",
        help="what a value outside the range of DTYPE gives (default: raise)",
    )


def _add_rename(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--rename",
        action="append",
        type=_parse_rename,
        metavar="PATTERN=REPLACEMENT",
        help="rewrite the first file's names into the second's, with a regular expression",
    )


def _add_matching(command: argparse.ArgumentParser) -> None:
    command.add_argument("module", metavar="MODULE")
    command.add_argument("checkpoint", metavar="CHECKPOINT")
    command.add_argument(
        "--convert", action="store_true", help="convert floats to each weight's type"
    )
    _add_rename(command)


def _add_transforms(command: argparse.ArgumentParser) -> None:
    command.add_argument("module", metavar="MODULE", nargs="?", default="-")
    for name, summary in {
        "inline": "turn resources into dense<>",
        "outline": "turn dense<> of 1 KiB or more into resources",
        "deduplicate": "merge equal resources",
        "fold": "evaluate transposes, reshapes, slices and casts of resources",
    }.items():
        command.add_argument(
            f"--{name}", dest="steps", action="append_const", const=(name,), help=summary
        )

    def add_step(option: str, name: str, **options: Any) -> None:
        command.add_argument(
            option, dest="steps", action="append", type=lambda value: (name, value), **options
        )

    add_step(
        "--cast", "cast", metavar="DTYPE", help="store wider floats of 1 KiB or more as bf16 or f16"
    )
    add_step(
        "--mixed-precision",
        "apply_mixed_precision",
        metavar="DTYPE",
        nargs="?",
        const=("apply_mixed_precision", "bf16"),
        help="compute matrix products and convolutions on bf16 (default) or f16 operands",
    )
    add_step(
        "--legalize",
        "legalize_weights",
        metavar="TARGET",
        help="store the weights so that iree or xla compiles them",
    )
    command.add_argument(
        "--exclude",
        action="append",
        metavar="GLOB",
        help="weights that --cast and --mixed-precision skip (default: quantization scales)",
    )


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="mlir-weights",
        description="Move weights between checkpoints and MLIR. `-` is standard input or output.",
    )
    parser.add_argument("--bindings", **_BINDINGS_OPTION)
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(
        run: Callable[[Any], int | None], error_status: int = 1
    ) -> argparse.ArgumentParser:
        name = run.__name__.removeprefix("run_")
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run, error_status=error_status)
        command.add_argument("--bindings", default=argparse.SUPPRESS, **_BINDINGS_OPTION)
        return command

    _add_conversion(command := add_command(_subcommands.run_import))
    _add_output(command)

    _add_conversion(command := add_command(_subcommands.run_convert))
    _add_output(command, is_module=False)

    command = add_command(_reports.run_inspect)
    command.add_argument("file", metavar="FILE")
    command.add_argument("--stats", action="store_true", help="read the data, and show statistics")
    command.add_argument("--json", action="store_true", help="print JSON")

    command = add_command(_reports.run_diff, error_status=2)
    command.add_argument("first", metavar="A")
    command.add_argument("second", metavar="B")
    for option, kind in (("--tolerance", "absolute"), ("--relative-tolerance", "relative")):
        summary = f"accept a tensor whose largest {kind} error is at most X (default: 0)"
        command.add_argument(option, type=_parse_tolerance, default=0.0, metavar="X", help=summary)
    _add_rename(command)

    command = add_command(_subcommands.run_split)
    command.add_argument("module", metavar="MODULE")
    command.add_argument(
        "--weights", required=True, metavar="FILE", help="the safetensors or IRPA file to write"
    )
    _add_output(command)

    _add_matching(command := add_command(_subcommands.run_attach))
    _add_output(command)

    _add_transforms(command := add_command(_subcommands.run_opt))
    _add_output(command)

    command = add_command(_subcommands.run_externalize)
    command.add_argument("module", metavar="MODULE")
    command.add_argument(
        "--to",
        choices=("parameters", "arguments"),
        default="parameters",
        help="default: parameters",
    )
    command.add_argument("--scope", default="model", help="the parameters' scope (default: model)")
    command.add_argument("--weights", metavar="FILE", help="also write the module's data there")
    _add_output(command)

    _add_matching(command := add_command(_subcommands.run_parameters))
    _add_output(command, is_module=False)
    return parser
