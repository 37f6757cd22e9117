"""Makes the `async_` version of a blocking call. It works from any event loop, and can be cancelled."""

import asyncio
import contextvars
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_cancellation: contextvars.ContextVar[Future[None]] = contextvars.ContextVar("cancellation")
_awaiting_task: contextvars.ContextVar[object] = contextvars.ContextVar("awaiting_task", default=None)


def on_cancel(action: Callable[[], object]) -> None:
    """Inside an `async_` call, run `action` when that call is cancelled, or now if it already has been."""
    if (cancellation := _cancellation.get(None)) is not None:
        cancellation.add_done_callback(lambda _: action())


def caller() -> object:
    """Return the asyncio task that awaits this call, or else the thread that makes it."""
    return _awaiting_task.get() or threading.current_thread()


def async_version(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, Coroutine[Any, Any, _Result]]:
    async def call(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        outcome, cancellation, task = Future[_Result](), Future[None](), asyncio.current_task()
        outcome.set_running_or_notify_cancel()

        def run() -> None:
            _cancellation.set(cancellation)
            _awaiting_task.set(task)
            try:
                outcome.set_result(function(*args, **kwargs))
            except BaseException as error:
                outcome.set_exception(error)

        # A pool would fill up with calls that wait for rows, and leave no thread for the puts that they wait for.
        threading.Thread(target=run, name="shoal-queue-call", daemon=True).start()
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            cancellation.set_result(None)
            raise

    call.__name__, call.__doc__ = f"async_{function.__name__}", function.__doc__
    call.__qualname__ = function.__qualname__.removesuffix(function.__name__) + call.__name__
    call.__module__, call.__dict__["__wrapped__"] = function.__module__, function
    return call
