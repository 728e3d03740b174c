"""Futures that another thread completes."""

import asyncio
from contextlib import suppress


def settle(future: asyncio.Future[None], failure: BaseException | None = None) -> None:
    """Complete a future, unless it is cancelled or complete."""
    if future.done():
        return
    if failure:
        future.set_exception(failure)
    else:
        future.set_result(None)


def settle_from_thread(future: asyncio.Future[None], failure: BaseException | None = None) -> None:
    with suppress(RuntimeError):  # its loop has ended
        future.get_loop().call_soon_threadsafe(settle, future, failure)
