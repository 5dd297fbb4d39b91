"""The `dtopk` command. Each subcommand imports what it needs itself, so that help comes at once."""

import atexit
import gc
import logging
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

import dtopk
from dtopk.cli.cluster import cluster
from dtopk.cli.common import printable, say
from dtopk.cli.info import info
from dtopk.cli.knn import knn
from dtopk.cli.quantiles import quantile
from dtopk.cli.run import run
from dtopk.core import config
from dtopk.io.storage.errors import InputWarning


@click.group(
    "dtopk",
    commands=[run, quantile, knn, cluster, info],
    epilog="\b\nExample:\n  dtopk run scores.npy -k 10 -o best.npz",
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(dtopk.__version__, message="%(prog)s %(version)s")
def _command() -> None:
    """Batched top-k from files, on the CPU, on GPUs or on a cluster."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command. A mistake ends the process with one line that names the cause."""
    if arguments is None:  # the process is ours
        # Collecting among the libraries' objects, as they load and at exit, takes a fifth of a job.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    debug = config.get("debug")
    # Dask logs each failure, with its traceback, besides raising it.
    logging.disable(logging.NOTSET if debug else logging.ERROR)
    try:
        with warnings.catch_warnings(action=None if debug else "ignore"):
            warnings.simplefilter("default", InputWarning)
            warnings.filterwarnings("default", module=r"dtopk\.launch")
            if not debug:
                warnings.showwarning = _warn
            _command.main(arguments, "dtopk", standalone_mode=False)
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
    except Exception as error:
        if debug:
            raise
        _fail(f"{error!r}, which is a fault of dtopk; DASK_DTOPK__DEBUG=True shows where", 1)
    finally:
        logging.disable(logging.NOTSET)


def _fail(message: str, status: int) -> NoReturn:
    _say_in_a_line(message)
    sys.exit(status)


def _warn(message: Warning | str, *where: object, **more: object) -> None:
    _say_in_a_line(f"warning: {message}")


def _say_in_a_line(message: str) -> None:
    say(printable(f"dtopk: {' '.join(line.strip() for line in message.splitlines())}"))
