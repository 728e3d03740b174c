"""Futures that another thread completes, and their event loop."""

import asyncio
from contextlib import suppress


class OwnedLoop(asyncio.SelectorEventLoop):
    """An event loop that only its owner closes.

    asyncio's own closes itself when collected, and prints a traceback if a signal or an error left it half made.
    """

    def __del__(self) -> None:
        pass


def settle(future: asyncio.Future[None], failure: BaseException | None = None) -> None:
    """Complete a future, unless it is cancelled or complete."""
    if future.done():
        return
    if failure:
        future.set_exception(failure)
    else:
        future.set_result(None)


def settle_from_thread(future: asyncio.Future[None], failure: BaseException | None = None) -> None:
    """Have a future's event loop complete it. Any thread may call this."""
    with suppress(RuntimeError):  # The loop has ended, so nothing waits for the future.
        future.get_loop().call_soon_threadsafe(settle, future, failure)
