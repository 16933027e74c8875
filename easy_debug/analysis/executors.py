"""Where tasks run: here, on this machine's cores, or on a Dask cluster."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

from easy_debug.analysis.options import Options
from easy_debug.base.errors import EasyDebugError, describe, import_extra

Mapper = Callable[[Callable[[Any], Any], Sequence[Any]], list[Any]]
_BATCHES_A_WORKER = 4


def run_here(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    return [function(item) for item in items]


def _spread(executor: Executor, workers: int, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    size = -(-len(items) // (workers * _BATCHES_A_WORKER)) or 1
    futures = [executor.submit(run_here, function, items[at : at + size]) for at in range(0, len(items), size)]
    try:
        return [result for future in futures for result in future.result()]
    except BrokenExecutor:
        raise EasyDebugError("a worker process died, perhaps for lack of memory. Try fewer --workers.") from None


@contextlib.contextmanager
def mapper(options: Options, remote: bool = False) -> Iterator[Mapper]:
    if options.dask:
        distributed = import_extra("dask.distributed", "dask", "--dask")
        try:
            client = distributed.Client(options.dask, timeout=10, set_as_default=False)
        except (OSError, ValueError) as error:
            raise EasyDebugError(
                f"no Dask scheduler at {options.dask} ({describe(error)}). Check --dask."
            ) from None
        with client:
            threads = sum(client.nthreads().values())
            if not threads:
                raise EasyDebugError(f"the Dask cluster at {options.dask} has no worker. Start one first.")
            yield functools.partial(_spread, client.get_executor(pure=False, retries=2), threads)
    elif options.workers > 1:
        # Spawning would run the caller's script again, and fsspec's connections do not survive a fork.
        forks = sys.platform == "linux" and not remote
        pool = (
            ProcessPoolExecutor(options.workers, multiprocessing.get_context("fork"))
            if forks
            else ThreadPoolExecutor(options.workers)
        )
        with pool:
            yield functools.partial(_spread, pool, options.workers)
    else:
        yield run_here
