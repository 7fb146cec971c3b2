"""The `recloom` command."""

import signal
import sys
import warnings

from recloom.errors import UserError

__all__ = ["main"]


def main() -> None:
    from recloom.cli.commands import app

    # A scheduler's SIGTERM then cleans up as Ctrl-C does.
    previous = signal.signal(signal.SIGTERM, _interrupt)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            app(prog_name="recloom")
    except (UserError, MemoryError) as error:
        _fail(str(error) or "Out of memory. Use a smaller model or batch.")
    except OSError as error:  # such as no permission, or a full disk
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"{where}{error.strerror or error}")
    finally:
        signal.signal(signal.SIGTERM, previous)


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt(signal.Signals(number))


def _show_warning(message: Warning | str, *details: object, **more: object) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
