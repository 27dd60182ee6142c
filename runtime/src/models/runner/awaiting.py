"""Runs an async stage's calls on one event loop, while a thread of the runner's waits for each."""

import importlib
import inspect
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any


def is_async(function: Any) -> bool:
    layers = [function, inspect.unwrap(function)]
    return any(map(inspect.iscoroutinefunction, layers)) or any(
        map(inspect.isasyncgenfunction, layers)
    )


async def outcome_of(call: Awaitable[Any]) -> tuple[Any, BaseException | None]:
    """A `SystemExit` that reached the loop would end it, and leave every other call waiting."""
    try:
        return await call, None
    except BaseException as error:
        return None, error


def unwrapped(outcome: tuple[Any, BaseException | None]) -> Any:
    value, error = outcome
    if error is not None:
        raise error
    return value


class EventLoop:
    def __init__(self) -> None:
        # Only async stages pay for this import.
        self.asyncio = importlib.import_module("asyncio")
        self.loop = self.asyncio.new_event_loop()

    def start(self, build: Callable[[], Any] = lambda: None) -> Any:
        """Returns what `build` makes inside the running loop, which clients of servers ask for."""

        async def built() -> Any:
            return build()

        made = unwrapped(self.loop.run_until_complete(outcome_of(built())))
        threading.Thread(target=self.run_forever, daemon=True).start()
        return made

    def run_forever(self) -> None:
        """A task of the stage's own may stop the loop, and the other calls still need it."""
        while True:
            try:
                self.loop.run_forever()
            except (SystemExit, KeyboardInterrupt):
                continue

    def wait(self, call: Awaitable[Any]) -> Any:
        return unwrapped(
            self.asyncio.run_coroutine_threadsafe(outcome_of(call), self.loop).result()
        )

    def resolve(self, returned: Any) -> Any:
        """What an async call gives, in the form that a plain one would."""
        if inspect.isawaitable(returned):
            returned = self.wait(returned)
        return self.items(returned) if isinstance(returned, AsyncIterator) else returned

    def items(self, source: AsyncIterator[Any]) -> Iterator[Any]:
        end = object()
        try:
            while (item := self.wait(anext(source, end))) is not end:
                yield item
        finally:
            if inspect.isasyncgen(source):
                self.wait(source.aclose())
