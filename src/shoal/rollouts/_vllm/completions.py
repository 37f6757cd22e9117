"""Has a vLLM server draw completions, many at a time."""

import asyncio
import collections
import json
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
import numpy as np

from shoal.rollouts._sampler import Completion, Request, Requests, SamplerLost
from shoal.rollouts._vllm.client import Client, cancel_all

GENERATE = "/inference/v1/generate"
_WAIT_S, _POLL_S, _PROBE_S = 0.1, 0.02, 2.0


@dataclass(frozen=True)
class Served:
    """A server that has been given some weights.

    Attributes:
        version: The random name of this update, which the server keeps until it is restarted or updated again.
        adapter: The name of the adapter that requests must ask for, if there is one.
        vocabulary: How many tokens the model can draw.
    """

    client: Client
    version: str
    adapter: str | None
    vocabulary: int

    def check_version(self, weight_info: Mapping[str, Any]) -> None:
        if weight_info["weight_version"] != self.version:
            cause = "has been restarted" if weight_info["weight_version"] == "default" else "is used by another run"
            raise SamplerLost(f"{self.client.name} {cause}, and no longer has this run's weights.")


async def complete_all(served: Served, requests: Requests, rows: int) -> None:
    """A completion is delivered only if the server still has our version after it has ended."""
    client, probe_at = served.client, time.monotonic() + _PROBE_S
    waiting = collections.deque[tuple[Request, int]]()
    running: dict[asyncio.Task[Completion], tuple[Request, int]] = {}
    async with client.session() as session:
        try:
            while requests.unfinished:
                for request in requests.take(0 if running or waiting else _WAIT_S):
                    waiting += ((request, number) for number in range(len(request.seeds)))
                while waiting and len(running) < rows:
                    row = waiting.popleft()
                    running[asyncio.create_task(_complete(served, session, *row))] = row
                if running:
                    await asyncio.wait(running, timeout=_POLL_S, return_when=asyncio.FIRST_COMPLETED)
                if ended := [task for task in running if task.done()]:
                    served.check_version(await client.ask(session, "/weight_info", requests.check))
                    for task in ended:
                        requests.deliver(*running.pop(task), task.result())
                elif time.monotonic() >= probe_at:
                    if (await client.ask(session, "/is_paused", requests.check))["is_paused"]:
                        raise SamplerLost(f"{client.name} has been paused.")
                    probe_at = time.monotonic() + _PROBE_S
        finally:
            await cancel_all(running)


async def _complete(served: Served, session: aiohttp.ClientSession, request: Request, number: int) -> Completion:
    """With stop texts the tokens are streamed, so that Shoal's own rule decides, and vLLM needs no tokenizer."""
    completion, is_streamed = Completion(), bool(request.stop.texts)
    body = {
        "model": served.adapter,
        "token_ids": request.prompt,
        "sampling_params": _sampling_parameters(request, number, served.vocabulary),
        "stream": is_streamed,
        "cache_salt": served.version,  # so that no prefix comes from what other weights have left in the cache
    }
    async with served.client.request(session, GENERATE, body) as response:
        if is_streamed:
            async for line in response.content:
                if line.startswith(b"data: {") and _extend(completion, request, json.loads(line[len(b"data: ") :])):
                    return completion
        elif _extend(completion, request, await response.json()):
            return completion
    raise SamplerLost(f"{served.client.name} broke off a completion.")


def _sampling_parameters(request: Request, number: int, vocabulary: int) -> dict[str, Any]:
    (seed,) = np.random.SeedSequence(request.seeds[number]).generate_state(1, np.uint64)
    return {
        "n": 1,
        "seed": int(seed) >> 1,  # vLLM keeps it in a signed integer
        "temperature": request.temperature,
        "top_p": request.top_p,
        "top_k": 0,
        "min_p": 0.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        "repetition_penalty": 1.0,
        "min_tokens": 0,
        "max_tokens": request.max_new_tokens,
        "ignore_eos": True,
        "stop_token_ids": sorted(token for token in request.stop.ids if 0 <= token < vocabulary),
        "logprobs": 0,  # that of the drawn token, and of no others
        "detokenize": False,
    }


def _extend(completion: Completion, request: Request, answer: Mapping[str, Any]) -> bool:
    """Adds an answer's tokens, up to the turn's end. Returns whether that has come."""
    for choice in answer.get("choices", ()):  # In a stream, an error has none.
        entries = choice["logprobs"]["content"]
        for token, entry in zip(choice["token_ids"], entries, strict=True):
            completion.tokens.append(token)
            completion.logprobs.append(entry["logprob"])
            completion.entropy -= entry["logprob"]
            if len(completion.tokens) == request.max_new_tokens or request.stop.is_met(completion.tokens):
                return True
    return False
