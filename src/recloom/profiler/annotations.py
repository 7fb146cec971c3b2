"""Named spans of time.

Open spans are tracked even while nothing captures, because a capture may start inside them. The
usual path takes no lock and relies on single dictionary and list operations being atomic.
"""

import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable
from time import perf_counter_ns
from typing import Any, NamedTuple, Self, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
Thread = tuple[int, str]  # the system's id, and the name
# The annotation; its start, or a unique negative number if nothing was capturing; and its thread.
Begun = tuple["Span", int, Thread]


class Ended(NamedTuple):
    name: str
    args: dict[str, object] | None
    start: int
    thread: Thread
    end: int
    end_thread: Thread
    error: type[BaseException] | None


class Recorder:
    """Collects the spans that end during a capture."""

    __slots__ = ("alarm", "dropped", "fields", "on_alarm", "room")

    def __init__(self, limit: int) -> None:
        # Those of each `Ended` in turn. An object for each would keep the garbage collector busy.
        self.fields: list[Any] = []
        self.room, self.dropped = limit * len(Ended._fields), 0
        # Any span that ends after this time makes the call.
        self.alarm, self.on_alarm = 2**63, lambda: None

    def add(self, span: Ended) -> None:
        # Steps get further room, since the rest of a trace is read by them.
        if len(self.fields) < self.room * (1 + str(span.name).startswith("ProfilerStep#")):
            self.fields += span
        else:
            with _lock:
                self.dropped += 1
        if span.end >= self.alarm:
            self.on_alarm()

    def ended(self) -> list[Ended]:
        fields, size = self.fields.copy(), len(Ended._fields)
        return [Ended._make(fields[first : first + size]) for first in range(0, len(fields), size)]


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.thread: Thread = threading.get_native_id(), threading.current_thread().name


_local = _PerThread()
_open: dict[object, Begun] = {}
_recorder: Recorder | None = None
_lock = threading.RLock()
_untimed = itertools.count(-1, -1).__next__


def annotate(name: str, /, **args: object) -> "Span":
    """Marks a span of time for `Profiler`, on any thread.

        with annotate("load batch", rows=256): ...

        @annotate("score")
        def score(): ...

        span = annotate("request").begin()
        span.end()  # perhaps on another thread

    Keywords appear as the span's arguments in the trace.
    """

    # Python calls a function much faster than it calls a class's __init__.
    span = Span()
    span.name = name
    span.args = args
    span._shared = False
    return span


class Span:
    """What `annotate` returns. Its `args` may be added to while it is open."""

    __slots__ = ("_shared", "args", "name")
    name: str
    args: dict[str, object]
    _shared: bool

    def __enter__(self) -> Self:
        begun = self, _untimed() if _recorder is None else perf_counter_ns(), _local.thread
        if _open.setdefault(self, begun) is not begun:  # it is open already, as in recursion
            self._shared = True
            _open[object()] = begun
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        recorder = _recorder
        if self._shared:
            self._end(kind)
        elif recorder is None:
            _open.pop(self, None)
        else:
            now, fields = perf_counter_ns(), recorder.fields
            if now < recorder.alarm and len(fields) < recorder.room and self in _open:
                _, start, thread = _open[self]
                fields += self.name, self.args or None, start, thread, now, thread, kind
                del _open[self]  # only now, so that a capture that stops meanwhile still finds it
            else:
                self._end(kind)

    def begin(self) -> Self:
        return self.__enter__()

    def end(self) -> None:
        if not self._end(None):
            raise RuntimeError(f"The annotation {self.name!r} is not open. Call begin() first.")

    def _end(self, kind: type[BaseException] | None) -> bool:
        """If it is open several times, this thread's newest ends, or else the newest of all."""
        with _lock:
            key: object = self
            if self._shared:
                own = [item for item in _open.copy().items() if item[1][0] is self]
                own.sort(key=lambda item: item[1][2] is _local.thread)
                key = own[-1][0] if own else self
            if (begun := _open.get(key)) is None:
                return False
            if (recorder := _recorder) is not None:
                now, here = perf_counter_ns(), _local.thread
                recorder.add(Ended(self.name, self.args, begun[1], begun[2], now, here, kind))
            _open.pop(key, None)
            return True

    def __call__(self, function: F) -> F:
        name, args = self.name, self.args
        if not isinstance(name, str):
            raise TypeError(f'annotate takes a name, as in @annotate("score"); got {name!r}.')

        def plain(*arguments: Any, **keywords: Any) -> Any:
            with annotate(name, **args):
                return function(*arguments, **keywords)

        def generator(*arguments: Any, **keywords: Any) -> Any:
            with annotate(name, **args):
                return (yield from function(*arguments, **keywords))

        async def coroutine(*arguments: Any, **keywords: Any) -> Any:
            with annotate(name, **args):
                return await function(*arguments, **keywords)

        wrapper: Callable[..., Any] = generator if inspect.isgeneratorfunction(function) else plain
        if inspect.iscoroutinefunction(function):
            wrapper = coroutine
        return cast(F, functools.wraps(function)(wrapper))


def attach(recorder: Recorder) -> None:
    global _recorder
    with _lock:
        if _recorder is not None:
            raise RuntimeError("Another Profiler is capturing. Stop it first.")
        _recorder = recorder


def detach() -> tuple[int, list[Ended]]:
    """The time, and the spans that are open then. Some may also reach the recorder as ended."""
    global _recorder
    now, still_open = perf_counter_ns(), list(_open.copy().values())
    _recorder = None
    return now, [
        Ended(span.name, span.args, start, thread, 2**63, thread, None)
        for span, start, thread in still_open
    ]


def is_capturing() -> bool:
    return _recorder is not None


def forget(annotation: Span) -> None:
    _open.pop(annotation, None)


def _after_fork() -> None:
    """A child, such as a loader's worker, must not fill a copy of the recorder that none reads."""
    global _recorder, _local, _lock
    _recorder, _local, _lock = None, _PerThread(), threading.RLock()
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
