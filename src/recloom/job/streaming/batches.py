"""Cutting a stream into batches. Each pass of the loop lasts until a checkpoint is due."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from recloom.data.stream import Stream
from recloom.errors import UserError
from recloom.features.rows import Rows, joined
from recloom.job.batches import Batch, as_batch
from recloom.job.streaming.opening import Opened

_POLL_SECONDS, _LARGEST_GROUP = 0.05, 1_000_000
_END = object()


class NoRows(Exception):
    """The input has ended, or a signal has come, before the pass had a batch."""


class StreamBatches:
    """Another thread reads and encodes ahead.

    Attributes:
        is_due: Is asked before each later batch of a pass, with whether the input has paused.
        while_idle: Is called now and then while no batch is ready.
    """

    def __init__(self, stream: Stream, opened: Opened) -> None:
        self._stream, self._opened, self._shape = stream, opened, opened.preprocessor.encoder.shape
        self._size, self._wait = (
            opened.config.training.batch_size,
            opened.config.stream.wait_seconds,
        )
        self._queue: queue.Queue[Any] = queue.Queue(2)
        self._reader: threading.Thread | None = None
        self._rows: Rows | None = None
        self._next, self._since, self._newest, self._is_paused = 0, 0.0, 0.0, False
        self.has_ended = self.is_interrupted = False
        self.is_due: Callable[[bool], bool] = lambda is_paused: False
        self.while_idle: Callable[[], None] = lambda: None

    def _read(self) -> None:
        try:
            for chunk in self._stream.chunks(self._opened.chunks):
                self._send(None if chunk is None else self._opened.encode(chunk))
            self._send(_END)
        except BaseException as error:
            self._send(error)

    def _send(self, item: Any) -> None:
        while not self._stream.is_closed:
            with contextlib.suppress(queue.Full):
                return self._queue.put(item, timeout=_POLL_SECONDS)
        return None

    def close(self) -> None:
        self._stream.is_closed = True

    @property
    def is_spent(self) -> bool:
        return self.has_ended and not self._waiting

    @property
    def _waiting(self) -> int:
        return 0 if self._rows is None else len(self._rows) - self._next

    def _receive(self) -> None:
        try:
            item = self._queue.get(timeout=_POLL_SECONDS)
        except queue.Empty:
            return
        if isinstance(item, BaseException):
            raise item
        # Only the input's own pause counts, so that files give the same batches on any machine.
        self._is_paused, self.has_ended = item is None, item is _END
        if isinstance(item, Rows) and len(item):
            self._newest = time.monotonic()
            if self._rows is not None and self._waiting:
                item = joined([self._rows.take(np.arange(self._next, len(self._rows))), item])
            else:
                self._since = self._newest
            self._rows, self._next = item, 0

    def _end_of_batch(self) -> int:
        """Say where the next batch ends, or give its start if it must wait for more rows."""
        rows, start, now = self._rows, self._next, time.monotonic()
        if rows is None or not self._waiting:
            return start
        end, groups = start + self._size, rows.groups
        if not groups.shape[1] and end <= len(rows):
            return end
        while end < len(rows):
            ahead = groups[end - 1 : end + self._size, 0]
            if len(changes := np.flatnonzero(ahead != ahead[0])):
                return end + int(changes[0]) - 1
            end += self._size
        if self.has_ended or (self._is_paused and now - self._newest > self._wait):
            return len(rows)
        if self._waiting > _LARGEST_GROUP + self._size:
            raise UserError(f"A group has over {_LARGEST_GROUP:,} rows in a row. Check data.group.")
        if not (self._is_paused and now - self._since > self._wait):
            return start
        # The last group may still be coming.
        earlier = np.flatnonzero(groups[start:, 0] != groups[-1, 0]) if groups.shape[1] else None
        return len(rows) if earlier is None else start + int(earlier.max(initial=-1)) + 1

    def __iter__(self) -> Iterator[Batch]:
        if self._reader is None:
            self._reader = threading.Thread(target=self._read, name="recloom-stream", daemon=True)
            self._reader.start()
        keys, given = tuple(self._shape.features), False
        while True:
            is_idle = self._is_paused and not self._waiting
            if given and (self.is_spent or self.is_due(is_idle)):
                return
            if (end := self._end_of_batch()) > self._next and self._rows is not None:
                rows = self._rows.take(np.arange(self._next, end))
                self._next, self._since, given = end, self._newest, True
                self._stream.use(int(rows.places[-1, 0]) + 1)
                yield as_batch(rows, keys, self._shape.offset_dtype)
            elif self.is_spent or self.is_interrupted:
                raise NoRows
            else:
                self.while_idle()
                self._receive()

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stream.load_state_dict(state)
