"""Makes the `async_` version of a blocking method. It works from any event loop, and can be cancelled."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, Concatenate, ParamSpec, TypeVar

_Self = TypeVar("_Self")
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_cancellation: contextvars.ContextVar[Future[None]] = contextvars.ContextVar("cancellation")


def on_cancel(action: Callable[[], object]) -> None:
    """Inside an `async_` call, run `action` when that call is cancelled, or now if it already has been."""
    if (cancellation := _cancellation.get(None)) is not None:
        cancellation.add_done_callback(lambda _: action())


def async_version(
    method: Callable[Concatenate[_Self, _Arguments], _Result],
) -> Callable[Concatenate[_Self, _Arguments], Coroutine[Any, Any, _Result]]:
    async def call(self: _Self, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        outcome, cancellation = Future[_Result](), Future[None]()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            _cancellation.set(cancellation)
            try:
                outcome.set_result(method(self, *args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        # A pool would fill up with calls that wait for rows, and leave no thread for the puts that they wait for.
        threading.Thread(target=run, name="shoal-queue-call", daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            cancellation.set_result(None)
            raise

    call.__name__, call.__doc__ = f"async_{method.__name__}", method.__doc__
    call.__dict__["__wrapped__"] = method
    return call
