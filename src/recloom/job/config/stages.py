"""A config at each stage of its life. Each stage is a type, so one cannot stand in for another.

Config          what the user has asked for, in which anything may be left open
ResolvedConfig  the same once the files have been read, with every column's role and label's kind
StoredConfig    the same once the rows have been counted, with nothing "auto" left; a run stores it
ScoringConfig   the part that a trained model needs, with how the rows to be scored are written
"""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from recloom.data.settings import Section
from recloom.features.labels import TargetReader
from recloom.features.roles.catalog import Column
from recloom.job.config.sections import (
    Count,
    DataSettings,
    MetricsSettings,
    ModelSettings,
    Rate,
    RunSettings,
    ScheduleSettings,
    ShardingSettings,
    TrainingSettings,
)
from recloom.tasks.base import Task
from recloom.tasks.catalog import Label

CONFIG_VERSION = 2
# In a config of version 1, each newer key takes the value that gives that release's behaviour.
_AS_IN_VERSION_1 = {"data": {"sort_columns": False, "id_spelling": 1}}
# These sections have fixed keys, unlike [labels] and [columns], and are written in this order.
SECTIONS: dict[str, type[Section]] = {
    "data": DataSettings,
    "model": ModelSettings,
    "training": TrainingSettings,
    "schedule": ScheduleSettings,
    "metrics": MetricsSettings,
    "sharding": ShardingSettings,
    "run": RunSettings,
}


class ModelSections(Section):
    version: Literal[2] = 2
    data: DataSettings = DataSettings()
    labels: dict[str, Label] = Field(default={})
    columns: dict[str, Column] = Field(default={})
    model: ModelSettings = ModelSettings()
    metrics: MetricsSettings = MetricsSettings()

    @model_validator(mode="before")
    @classmethod
    def _migrated(cls, values: Any) -> Any:
        if not isinstance(values, dict) or values.get("version") != 1:
            return values
        values = values | {"version": CONFIG_VERSION}
        for title, earlier in _AS_IN_VERSION_1.items():
            if isinstance(section := values.get(title, {}), dict):
                values[title] = earlier | section
        return values


class JobSections(ModelSections):
    training: TrainingSettings = TrainingSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    sharding: ShardingSettings = ShardingSettings()
    run: RunSettings = RunSettings()


class Config(JobSections):
    """What the user has asked for."""


class KnownModel(ModelSections):
    """The stages from which a model can be built."""

    @model_validator(mode="after")
    def _every_label_has_a_kind(self) -> Self:
        if not self.labels or self.labels.keys() != set(self.data.labels):
            raise ValueError("its labels are not those that it was trained on")
        return self

    @property
    def tasks(self) -> list[Task[Any]]:
        return [self.labels[name].task(name) for name in self.data.labels]

    @property
    def targets(self) -> TargetReader:
        return TargetReader(self.tasks, self.data.weight, self.data.group, self.data.weight_decimal)


class ResolvedConfig(KnownModel, JobSections):
    """It lists every column of the training files, and its paths are absolute."""

    def settled(self, **chosen: Any) -> "StoredConfig":
        """Put these values in place of those training settings that are "auto"."""
        values = self.model_dump()
        values["training"] |= {k: x for k, x in chosen.items() if values["training"][k] == "auto"}
        return StoredConfig.model_validate(values)


class SettledTraining(TrainingSettings):
    batch_size: Count
    sparse_lr: Rate


class StoredConfig(KnownModel, JobSections):
    """Every setting as training uses it."""

    training: SettledTraining


class ScoringConfig(KnownModel):
    """A bundle stores this."""
