"""The only code that waits. All else is written once, as generators of what to wait for."""

import asyncio
import functools
import os
import time
import weakref
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import httpx

T = TypeVar("T")


@dataclass(frozen=True)
class Send:
    request: httpx.Request
    proxy: Any
    after: float = 0
    """Seconds to sleep first."""


Outcome: TypeAlias = httpx.Response | httpx.RequestError
Call: TypeAlias = Generator[Send, Outcome, T]

# Each waiting command holds a connection.
_LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=200)
_async_clients: weakref.WeakKeyDictionary[
    asyncio.AbstractEventLoop, dict[Any, httpx.AsyncClient]
] = weakref.WeakKeyDictionary()


@functools.cache
def _client(proxy: Any, pid: int) -> httpx.Client:
    return httpx.Client(proxy=proxy, limits=_LIMITS)


def _async_client(proxy: Any) -> httpx.AsyncClient:
    clients = _async_clients.setdefault(asyncio.get_running_loop(), {})
    if proxy not in clients:
        clients[proxy] = httpx.AsyncClient(proxy=proxy, limits=_LIMITS)
    return clients[proxy]


def run(call: Call[T]) -> T:
    try:
        send = next(call)
        while True:
            time.sleep(send.after)
            outcome: Outcome
            try:
                # A forked process must not share its parent's connections.
                outcome = _client(send.proxy, os.getpid()).send(send.request)
            except httpx.RequestError as error:
                outcome = error
            send = call.send(outcome)
    except StopIteration as done:
        result: T = done.value
        return result


async def run_async(call: Call[T]) -> T:
    try:
        send = next(call)
        while True:
            await asyncio.sleep(send.after)
            outcome: Outcome
            try:
                outcome = await _async_client(send.proxy).send(send.request)
            except httpx.RequestError as error:
                outcome = error
            send = call.send(outcome)
    except StopIteration as done:
        result: T = done.value
        return result
