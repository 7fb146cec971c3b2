"""The `recloom` command."""

import sys

from recloom.errors import UserError

__all__ = ["main"]


def main() -> None:
    from recloom.cli.commands import app

    try:
        app(prog_name="recloom")
    except UserError as error:
        _fail(str(error))
    except OSError as error:  # such as no permission, or a full disk
        where = f"{error.filename}: " if error.filename else ""
        _fail(f"{where}{error.strerror or error}")


def _fail(message: str) -> None:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(2)
