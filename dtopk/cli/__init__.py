"""The `dtopk` command. Each subcommand imports what it needs itself, so that help comes at once."""

import logging
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from dtopk import config
from dtopk.cli.cluster import cluster
from dtopk.cli.info import info
from dtopk.cli.selecting import knn, run

_COMMAND = click.Group(
    "dtopk",
    commands=[run, knn, cluster, info],
    help="Batched top-k from files, on the CPU, on GPUs or on a cluster.",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. A mistake ends the process with one line that names the cause."""
    debug = config.get("debug")
    # Dask logs each failure, with its traceback, besides raising it.
    logging.disable(logging.NOTSET if debug else logging.ERROR)
    try:
        with warnings.catch_warnings(action=None if debug else "ignore"):
            _COMMAND.main(arguments, "dtopk", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        _fail(error.format_message(), error.exit_code)
    except click.Abort:
        _fail("interrupted", 130)
    except (OSError, ValueError, TypeError, RuntimeError, MemoryError, ImportError) as error:
        if debug:
            raise
        _fail(str(error) or repr(error), 1)
    finally:
        logging.disable(logging.NOTSET)


def _fail(message: str, status: int) -> NoReturn:
    click.echo(f"dtopk: {' '.join(line.strip() for line in message.splitlines())}", err=True)
    sys.exit(status)
