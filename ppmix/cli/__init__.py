"""The `ppmix` command.

A subcommand is a module with `add_arguments(parser)` and `run(arguments)`, whose docstring is its
help. It imports the library inside `run`, so that `--help` does not wait for JAX.
"""

import argparse
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from types import FrameType
from typing import Any, NoReturn

from platformdirs import user_cache_path

from ppmix._util.version import __version__

SUBCOMMANDS = ("fit", "predict", "segment")
_STOPS = ("SIGTERM", "SIGHUP", "SIGQUIT", "SIGXCPU", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_CLOSED_PIPE = 141  # what a shell reports for SIGPIPE


def run() -> NoReturn:
    """The entry point: the settings that belong to a process of our own, then `main`."""
    # A signal's default action would skip the removal of drafts and of the copy of the table.
    for number in signal.Signals:
        if number.name in _STOPS and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, _stop)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    _keep_compiled_programs()
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:  # `ppmix predict ... | head` ends quietly
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        status = _CLOSED_PIPE
    sys.exit(status)


def _stop(number: int, frame: FrameType | None) -> NoReturn:
    sys.exit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a subcommand, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        raise
    except OSError as error:
        return _failed(f"{error.filename}: {error.strerror}." if error.filename else error)
    except (ValueError, TypeError, ImportError, MemoryError) as error:
        return _failed(error)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ppmix", description="Fit Bayesian mixture models, and find the number of clusters."
    )
    parser.add_argument("--version", action="version", version=f"ppmix {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in SUBCOMMANDS:
        module = import_module(f"ppmix.cli.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _keep_compiled_programs() -> None:
    """Turn on JAX's cache on disk, which it reads from the environment when it is imported."""
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with suppress(OSError):  # without a home to write to, the command only compiles again
            folder = user_cache_path("ppmix", appauthor=False) / "compiled"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    print(f"ppmix: warning: {message}", file=sys.stderr)


def _failed(cause: object) -> int:
    print("ppmix: error:", *(str(cause) or repr(cause)).splitlines(), file=sys.stderr)
    return 1
