"""The options that select what a run writes to its directory."""

import dataclasses

from purejaxdqn.config.fields import declare_setting, validate_setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class SaveOptions:
    """What a run writes to its directory. None of these options changes a result.

    Raises:
        InputError: if a value has the wrong type or is out of range.
    """

    checkpoint_seconds: float | None = declare_setting(
        None,
        "saving",
        "seconds between checkpoints",
        low=0.1,
        shown="45, or 60 per GB of state if that is longer",
    )
    keep_state: bool = declare_setting(
        False, "saving", "keep the final checkpoint, so that the run can be extended"
    )
    tensorboard: bool = declare_setting(False, "saving", "also write TensorBoard event files")

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, validate_setting(field, getattr(self, field.name)))


SAVE_OPTIONS = {field.name: field for field in dataclasses.fields(SaveOptions)}
