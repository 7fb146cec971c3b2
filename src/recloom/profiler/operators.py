"""PyTorch's operators and GPU kernels, by way of Kineto."""

import inspect
import os
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from recloom.errors import UserError
from recloom.profiler.reading.stream import TraceStream

_FRAME = ("Trace", None)  # categories of the window's markers, which the capture makes itself


class Operators:
    """One use of `torch.profiler`. Annotations never enter it, so they may cross its edges."""

    def __init__(self, profile: Any) -> None:
        self._profile, self._thread = profile, threading.get_ident()
        self.header: dict[str, Any] = {}

    @classmethod
    def prepare(cls) -> "Operators | None":
        import torch  # reading traces needs none of it

        from recloom._torch import private

        if private.is_profiling():
            warnings.warn(
                "torch.profiler is in use, so only annotations are captured.", stacklevel=1
            )
            return None
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it reports each start and stop
        kinds = torch.profiler.ProfilerActivity
        # Asking for CUDA would start it, in a job that has not.
        activities = [kinds.CPU, *([kinds.CUDA] if torch.cuda.is_initialized() else [])]
        profile = torch.profiler.profile(activities=activities)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*clears events")  # but this one has one cycle
            profile.prepare_trace()
        return cls(profile)

    def start(self) -> None:
        self._profile.start_trace()

    def pause(self) -> bool:
        """Collect no more. It works only on the thread that started them."""
        if own := threading.get_ident() == self._thread:
            self._profile.toggle_collection_dynamic(False, self._profile.activities)
        return own

    def stop(self) -> None:
        from recloom._torch import private

        if not private.is_profiling() and threading.get_ident() == self._thread:
            message = "torch.profiler was used inside a capture, which has lost its operators."
            warnings.warn(message, stacklevel=1)
        self._profile.stop_trace()

    def discard(self) -> None:
        """End one that is only prepared, by running it. Kineto has no other way back."""
        self.start()
        self.stop()

    def events(self, base: int) -> Iterator[dict[str, Any]]:
        """Yield events with `ts` and `dur` in whole nanoseconds, and `ts` from this Unix time."""
        # The C++ exporter garbles names that hold quotes or non-ASCII text.
        export, option = self._profile.export_chrome_trace, "use_python_export"
        options = {option: True} if option in inspect.signature(export).parameters else {}
        with tempfile.TemporaryDirectory(prefix="recloom-") as folder:
            path = Path(folder) / "operators.json"
            export(str(path), **options)
            try:
                yield from self._read(path, base)
            except UserError as error:
                warnings.warn(f"Some operators are missing from the trace: {error}", stacklevel=1)

    def _read(self, path: Path, base: int) -> Iterator[dict[str, Any]]:
        stream = TraceStream(path)
        self.header, shift = stream.header, None
        for event in stream:
            if shift is None:
                shift = _base_time(stream) - base
            if event.get("ph") != "M" and event.get("cat") in _FRAME:
                continue
            event["ts"] = round(event.get("ts", 0) * 1000) + shift
            if "dur" in event:
                event["dur"] = round(event["dur"] * 1000)
            yield event


def _base_time(stream: TraceStream) -> int:
    if "baseTimeNanoseconds" not in stream.header:  # some versions put it after the events
        stream = TraceStream(stream.path)
        for _ in stream:
            pass
    return int(stream.header.get("baseTimeNanoseconds", 0))
