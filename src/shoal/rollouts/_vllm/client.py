"""Calls one vLLM server. No call waits in silence, or for ever."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection
from pathlib import Path
from typing import Any

import aiohttp

from shoal._base import SilenceClock
from shoal.errors import ConfigError
from shoal.rollouts._sampler import SamplerLost
from shoal.train import Warn, send_to_controller

SILENCE_S = 120.0
_POLL_S, _HEALTH_S, _CONNECT_S, _REMINDER_S = 0.2, 2.0, 10.0, 60.0
_QUOTED = 500  # characters of an answer

Check = Callable[[], None]


class Unreachable(SamplerLost):
    """The server gave no answer."""


class ErrorAnswer(SamplerLost):
    """The server answered with an error, which it may have because it is dying or has been restarted."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text)
        self.status = status


class Client:
    """It uses no proxy and follows no redirect.

    Args:
        name: The server, as the subject of a sentence.
        watch: Raises `SamplerLost` if the server is known to be gone. It is called during every wait.
        silence: After how many seconds without an answer the server counts as lost.
    """

    def __init__(
        self,
        name: str,
        url: str,
        *,
        socket: Path | None = None,
        key: str | None = None,
        watch: Check = lambda: None,
        silence: float = SILENCE_S,
    ) -> None:
        self.name, self.watch = name, watch
        self._url, self._socket, self._silence = url, socket, silence
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}

    def call(self, route: str, check: Check, body: Any = None, *, more_seconds: float = 0.0) -> Any:
        """A POST if there is a `body`, and otherwise a GET. Returns the answer if it is JSON."""

        async def call() -> Any:
            async with self.session() as session:
                return await self.ask(session, route, check, body, more_seconds)

        return asyncio.run(call())

    def has_route(self, route: str, check: Check) -> bool:
        """A route that is there refuses a method that it does not have, so it can be found without being called."""
        try:
            self.call(route, check)
        except ErrorAnswer as error:
            if error.status not in (404, 405):
                raise
            return error.status == 405
        return True

    def session(self) -> aiohttp.ClientSession:
        """Each request has its own connection, since closing that is what makes vLLM abort the request."""
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        socket = self._socket
        connector = aiohttp.UnixConnector(str(socket), **options) if socket else aiohttp.TCPConnector(**options)
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_S)
        return aiohttp.ClientSession(connector=connector, headers=self._headers, timeout=timeout, trust_env=False)

    async def ask(
        self, session: aiohttp.ClientSession, route: str, check: Check, body: Any = None, more_seconds: float = 0.0
    ) -> Any:
        async def read() -> Any:
            async with self.request(session, route, body) as response:
                return await response.json() if response.content_type == "application/json" else None

        async def fail_with_engine() -> None:
            """A call that waits for an engine that has died gets no answer, and keeps the server from exiting."""
            while True:
                await asyncio.sleep(_HEALTH_S)
                async with self.request(session, "/health", None):
                    pass

        tasks = [asyncio.create_task(read()), asyncio.create_task(fail_with_engine())]
        clock, waited, remind_at = SilenceClock(), 0.0, _REMINDER_S
        try:
            while not (await asyncio.wait(tasks, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED))[0]:
                check()
                self.watch()
                if (waited := waited + clock.tick()) > self._silence + more_seconds:
                    raise Unreachable(f"{self.name} has not answered {route} in {waited:.0f} s.")
                if waited > remind_at:
                    send_to_controller(Warn("waiting", f"{self.name} has yet to answer {route}, after {waited:.0f} s."))
                    remind_at *= 2
            return next(task for task in tasks if task.done()).result()
        finally:
            await cancel_all(tasks)

    @contextlib.asynccontextmanager
    async def request(
        self, session: aiohttp.ClientSession, route: str, body: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """It has no time limit."""
        method = "GET" if body is None else "POST"
        try:
            async with session.request(method, self._url + route, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise self._error(route, response.status, await response.text(errors="replace"))
                yield response
        except (aiohttp.ClientError, OSError) as error:
            raise Unreachable(f"{self.name} does not answer: {str(error) or type(error).__name__}.") from error

    def _error(self, route: str, status: int, text: str) -> Exception:
        if status in (401, 403):
            return ConfigError(f"{self.name} asks for an API key. Put the right one in the variable VLLM_API_KEY.")
        answer = f"{self.name} answered {route} with status {status}: {' '.join(text.split())[:_QUOTED]}"
        # The same request would be refused again.
        return ConfigError(answer) if status in (400, 422) else ErrorAnswer(f"{answer}.", status)


async def cancel_all(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Returns once their connections are closed."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
