"""The file that says what a folder is, and in which format. It is always written last."""

import json
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self

import pyarrow as pa
from pydantic import BaseModel, ConfigDict, ValidationError

from recloom import __version__
from recloom._io.files import write_text
from recloom.artifact import layout
from recloom.errors import UserError

FORMAT = 1
_DAMAGE = (OSError, EOFError, ValueError, LookupError, TypeError, AttributeError, RuntimeError)


class Manifest(BaseModel):
    """What runs and bundles have in common.

    Attributes:
        columns: Those of the first training file.
        headerless: Whether that file had no names for them.
    """

    model_config = ConfigDict(frozen=True, strict=True)
    file_name: ClassVar[str]

    format: int = FORMAT
    recloom: str = __version__
    columns: list[str]
    headerless: bool

    def write(self, folder: Path) -> None:
        write_text(folder / self.file_name, json.dumps(self.model_dump(), indent=2) + "\n")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / cls.file_name
        with reading(folder):
            stored = json.loads(path.read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(
                    f"{folder} has {path.stem} format {stored['format']}. Upgrade Recloom to use "
                    "it."
                )
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            field = error.errors()[0]["loc"][0]
            raise damaged_error(folder, f"{path.name} lacks {field!r}") from None


class RunManifest(Manifest):
    """A run also knows what it was trained on.

    Attributes:
        data: The SHA-256 of each "train" and "valid" file, by its path.
        facts: The counts of rows and the sizes of tables, for the report.
    """

    file_name = layout.RUN_MANIFEST

    data: dict[str, dict[str, str]]
    facts: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> Self:
        if (folder / cls.file_name).is_file():
            return super().read(folder)
        problem = f"has no {cls.file_name}" if folder.is_dir() else "is not a folder"
        problem = "is a bundle, which only scores" if is_bundle(folder) else problem
        raise UserError(f"{folder} {problem}. Give the --out folder of `recloom train`.")


class BundleManifest(Manifest):
    file_name = layout.BUNDLE_MANIFEST

    bits: int | None = None  # Only quantized tables have these.


def is_bundle(folder: Path) -> bool:
    return (folder / layout.BUNDLE_MANIFEST).is_file()


@contextmanager
def reading(folder: Path) -> Iterator[None]:
    """Put whatever goes wrong in the block down to damage in this folder's files."""
    try:
        yield
    except UserError:
        raise
    except (*_DAMAGE, zipfile.BadZipFile, pa.ArrowException) as error:
        raise damaged_error(folder, error) from None


def damaged_error(folder: Path, cause: object) -> UserError:
    text = " ".join(str(cause).split())[:200]
    return UserError(
        f"{folder} is damaged, or its files were edited ({text}). Restore it or train again."
    )
