"""`cluster up` and `cluster join`, which run until the scheduler closes or a signal arrives."""

import asyncio
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from typing import Any, cast

from distributed import Nanny, Scheduler, SchedulerPlugin

from dtopk.launch import clients
from dtopk.launch.keys import new_keys, security_of
from dtopk.launch.record import Record
from dtopk.launch.workers import Workers, main_script_hidden, on_loopback


def up(
    folder: Path, host: str, dashboard_port: int, workers: Workers, ready: Callable[[str], None]
) -> None:
    """Runs a scheduler and `workers`. `folder` names the cluster once they all run."""
    _claim(folder)
    keys = new_keys()

    async def serve(cleanup: AsyncExitStack) -> None:
        scheduler = Scheduler(
            host=host,
            port=0,
            protocol="tls",
            security=security_of(*keys),
            dashboard_address=on_loopback(dashboard_port),
        )
        if dashboard_port not in (0, cast(Any, scheduler.http_server).port):  # Dask took another
            raise OSError(f"--dashboard-port {dashboard_port} is in use, or not allowed")
        try:
            await scheduler
        except (OSError, RuntimeError) as error:
            raise OSError(f"cannot listen on {host}: {error.__cause__ or error}") from error
        scheduler.add_plugin(_WorkersEndFirst(scheduler))
        record = Record(scheduler.address, socket.gethostname(), *keys)
        cleanup.callback(record.withdraw, folder)  # last of all, as `down` waits for it
        cleanup.push_async_callback(scheduler.close)
        await _start(workers.nannies(record.address, record.security), cleanup)
        record.publish(folder)
        ready(record.address)
        await scheduler.finished()

    _run_until_signal(serve)


def join(folder: Path, workers: Workers, ready: Callable[[str], None]) -> None:
    """Runs `workers` for the cluster in `folder`."""
    record = clients.live_record(folder)

    async def serve(cleanup: AsyncExitStack) -> None:
        nannies = workers.nannies(record.address, record.security)
        await _start(nannies, cleanup)
        ready(record.address)
        await asyncio.gather(*(nanny.finished() for nanny in nannies))
        ended = await asyncio.to_thread(clients.ends, record, folder, clients.seconds("connect"))
        if not ended and not clients.answers(record.address, record.security):
            raise ConnectionError(f"the scheduler at {record.address} was lost")

    _run_until_signal(serve)


class _WorkersEndFirst(SchedulerPlugin):
    """Ends every host's workers while the scheduler still answers, so none logs it as lost."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler

    async def before_close(self) -> None:
        nannies = [worker.nanny for worker in self.scheduler.workers.values() if worker.nanny]
        # A nanny that closes sends no reply, so what counts is that its worker has left.
        asked = [self.scheduler.rpc(nanny).terminate() for nanny in nannies]
        asking = asyncio.gather(*asked, return_exceptions=True)
        deadline = time.monotonic() + clients.seconds("connect")
        while self.scheduler.workers and not asking.done() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        asking.cancel()
        with suppress(asyncio.CancelledError):
            await asking


def _claim(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot create the folder {folder}: {error.strerror}") from error
    with suppress(FileNotFoundError):
        earlier = Record.load(folder)
        if clients.answers(earlier.address, earlier.security):
            raise FileExistsError(f"a cluster is already up in {folder}, at {earlier.address}")
        earlier.withdraw(folder)


async def _start(nannies: list[Nanny], cleanup: AsyncExitStack) -> None:
    async def close() -> None:
        await asyncio.gather(*(nanny.close() for nanny in nannies), return_exceptions=True)

    # A nanny cannot close while it starts, so neither a signal nor a failure cuts that short.
    starting = asyncio.gather(*(nanny.start() for nanny in nannies), return_exceptions=True)
    cleanup.push_async_callback(close)
    cleanup.push_async_callback(lambda: starting)
    for outcome in await asyncio.shield(starting):
        if isinstance(outcome, BaseException):
            while outcome.__cause__:
                outcome = outcome.__cause__
            raise RuntimeError(f"a worker failed to start: {outcome!r}") from outcome


def _run_until_signal(serve: Callable[[AsyncExitStack], Awaitable[None]]) -> None:
    async def main() -> None:
        async with AsyncExitStack() as cleanup:
            serving = asyncio.ensure_future(serve(cleanup))
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    asyncio.get_running_loop().add_signal_handler(number, serving.cancel)
            with suppress(asyncio.CancelledError):
                await serving

    with main_script_hidden():
        asyncio.run(main())
