"""The options of `record`. This module does not import JAX."""

import dataclasses

from purejaxdqn.config.declarations import MAX_SEED
from purejaxdqn.config.fields import declare_fraction, declare_setting, validate_setting


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """The numeric arguments of `record`.

    Raises:
        InputError: if a value is invalid.
    """

    steps: int = declare_setting(100_000, "record", "number of transitions")
    epsilon: float = declare_fraction(0.0, "record", "probability of a random legal action")
    seed: int = declare_setting(
        0, "record", "seed of the episodes and the random actions", low=0, high=MAX_SEED
    )

    def __post_init__(self) -> None:
        for name, field in RECORD_OPTIONS.items():
            object.__setattr__(self, name, validate_setting(field, getattr(self, name)))


RECORD_OPTIONS = {field.name: field for field in dataclasses.fields(RecordOptions)}
