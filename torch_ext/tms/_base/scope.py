"""Context managers that can be entered again, nested, and used as decorators."""

import functools
import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import AbstractContextManager, ContextDecorator
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Scope(ContextDecorator, AbstractContextManager[None]):
    """As a decorator, it covers the body of a coroutine or a generator, not just its creation."""

    def __call__(self, function: Function) -> Function:
        async def coroutine(*args: Any, **kwargs: Any) -> Any:
            with self:
                return await function(*args, **kwargs)

        # Each step enters the scope anew, because the next step may run on another thread.
        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            steps = function(*args, **kwargs)
            step, argument = steps.send, None
            while True:
                try:
                    with self:
                        item = step(argument)
                except StopIteration as end:
                    return end.value
                try:
                    step, argument = steps.send, (yield item)
                except BaseException as error:
                    step, argument = steps.throw, error

        async def async_generator(*args: Any, **kwargs: Any) -> AsyncGenerator[Any, Any]:
            steps = function(*args, **kwargs)
            step, argument = steps.asend, None
            while True:
                try:
                    with self:
                        item = await step(argument)
                except StopAsyncIteration:
                    return
                try:
                    step, argument = steps.asend, (yield item)
                except BaseException as error:
                    step, argument = steps.athrow, error

        for is_of_kind, wrapper in (
            (inspect.iscoroutinefunction, coroutine),
            (inspect.isgeneratorfunction, generator),
            (inspect.isasyncgenfunction, async_generator),
        ):
            if is_of_kind(function):
                return cast(Function, functools.wraps(function)(wrapper))
        return super().__call__(function)


class Calls(Scope):
    """A scope that makes one call when it is entered, and another when it is left."""

    def __init__(self, enter: Callable[[], None], leave: Callable[[], None]) -> None:
        self._enter = enter
        self._leave = leave

    def __enter__(self) -> None:
        self._enter()

    def __exit__(self, *exception: object) -> None:
        self._leave()
