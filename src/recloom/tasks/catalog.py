"""Every kind of label, and the `[labels]` section that is made from them."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, model_validator

from recloom.features.kinds import Catalog, in_words
from recloom.tasks.base import Task

TASKS: Catalog[Task[Any]] = Catalog(
    "recloom.tasks.binary:Binary",
    "recloom.tasks.regression:Regression",
)

if TYPE_CHECKING:  # A type checker cannot follow what is made from the catalog.
    from recloom.data.settings import Section as _Options

    _Name = str
else:
    _Options, _Name = TASKS.all_options(), Literal[tuple(TASKS)]


class Label(_Options):
    """How to read one label. In a config, a bare kind stands for `{kind = ...}`."""

    kind: _Name = Field(
        default=TASKS.default,
        description=f"{in_words(TASKS)}. A label that is not listed is inferred.",
    )

    @model_validator(mode="before")
    @classmethod
    def _with_kind(cls, entry: Any) -> Any:
        return TASKS.with_kind("kind", entry)

    @property
    def lacks_decimal(self) -> bool:
        """Whether its kind reads numbers, whose decimal mark is still to be inferred."""
        takes_one = "decimal" in TASKS[self.kind].Options.model_fields
        return takes_one and self.model_dump()["decimal"] == "auto"

    def task(self, column: str) -> Task[Any]:
        return TASKS[self.kind](column, self)


def guess_label(values: Mapping[str, int]) -> tuple[Label, str]:
    """Give the label's settings, and a few words on them."""
    guesses = (task.guess(Counter(values)) for task in TASKS.by_precedence())
    kind, reason, options = next(filter(None, guesses))
    return Label.model_validate({"kind": kind, **options}), reason


def by_kind(tasks: Sequence[Task[Any]]) -> dict[type[Task[Any]], list[str]]:
    """Give the labels of each kind that occurs, in the catalog's order."""
    labels = {kind: [x.column for x in tasks if type(x) is kind] for kind in TASKS.values()}
    return {kind: names for kind, names in labels.items() if names}
