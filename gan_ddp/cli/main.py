"""The `gan-ddp` command: picks a subcommand, and turns errors into messages and exit statuses."""

import argparse
import io
import os
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from gan_ddp import __version__, console
from gan_ddp.config.stored import hide_password
from gan_ddp.errors import LocalError, TrainingError, UserError, is_out_of_memory, refuse_windows, suggest

_COMMANDS = (
    *("train", "sample", "apply", "interpolate", "mix", "project"),
    *("compare", "evaluate", "export", "prepare", "models", "doctor"),
)
_SIZE_OPTIONS = ("samples", "batch_size", "resolution", "tile", "seeds", "rows", "columns", "frames", "scale")
_SECONDS_TO_LET_FIRST_RANK_SPEAK = 30


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{hide_password(message)}. See '{self.prog} --help'.")


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may be in a script that the locale lacks.
    try:
        try:
            _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            print(end="", flush=True)
    except BrokenPipeError:  # The reader has had enough, as in `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits.
        return 141
    except (UserError, TrainingError) as error:
        _report_once(error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(argv: list[str]) -> None:
    if not argv or argv[0].startswith("-"):
        _overview().parse_args(argv or ["--help"])
        raise UserError(f"Name a command first. {suggest('', _COMMANDS)}")
    if argv[0] not in _COMMANDS:
        raise UserError(f"Unknown command '{argv[0]}'. {suggest(argv[0], _COMMANDS)}")
    refuse_windows()
    command = import_module(f"gan_ddp.cli.{argv[0]}")
    parser = _Parser(prog=f"gan-ddp {argv[0]}", description=command.__doc__)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(argv[1:])
    try:
        command.run(args)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, TrainingError) or not is_out_of_memory(error):
            raise
        options = ", ".join(f"--{name.replace('_', '-')}" for name in _SIZE_OPTIONS if name in args)
        mend = f"Ask for less ({options}), or free some" if options else "Free some"
        raise UserError(f"There is not enough memory for this. {mend}.") from error


def _overview() -> argparse.ArgumentParser:
    parser = _Parser(prog="gan-ddp", description="Train GANs on your own images, and put them to use.")
    parser.add_argument("--version", action="version", version=f"gan-ddp {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name in _COMMANDS:
        commands.add_parser(name, help=import_module(f"gan_ddp.cli.{name}").__doc__)
    return parser


def _report_once(error: Exception) -> None:
    """Once a node. torchrun ends the other ranks when the first has spoken; one that is still here was alone in it."""
    if os.environ.get("LOCAL_RANK", "0") != "0" and not isinstance(error, LocalError):
        if "TORCHELASTIC_RUN_ID" not in os.environ:
            return
        time.sleep(_SECONDS_TO_LET_FIRST_RANK_SPEAK)
    console.report_error(str(error))
