"""Combining `concurrent.futures.Future`s, which the standard library leaves to its users."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any


def settle(future: Future[Any], compute: Callable[[], Any]) -> None:
    """Give `future` the outcome of `compute`, unless it was cancelled or has one already."""
    with suppress(InvalidStateError):
        try:
            result = compute()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def reject(future: Future[Any], error: Exception) -> None:
    with suppress(InvalidStateError):
        future.set_exception(error)


def started() -> Future[Any]:
    """A future that cannot be cancelled, because its work may already have an effect."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def chain(first: Future[Any], then: Callable[[Any], Any]) -> Future[Any]:
    second = started()
    first.add_done_callback(lambda _: settle(second, lambda: then(first.result())))
    return second


def join(futures: Sequence[Future[Any]]) -> Future[list[Any]]:
    joined, done = started(), itertools.count(1)

    def one_done(_: Future[Any]) -> None:
        if next(done) == len(futures):
            settle(joined, lambda: [future.result() for future in futures])

    for future in futures:
        future.add_done_callback(one_done)
    return joined
