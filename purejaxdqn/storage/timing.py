"""The time that a run has taken, as `summary.json` and checkpoints store it."""

from typing import NamedTuple


class Timing(NamedTuple):
    """Wall-clock seconds, summed over a run's resumes."""

    compile_s: float = 0.0
    train_s: float = 0.0  # including logging, evaluations and checkpoints

    @staticmethod
    def from_json(stored: dict[str, float]) -> Timing:
        """Invert `to_json`."""
        return Timing(compile_s=stored["compile_s"], train_s=stored["train_s"])

    def to_json(self) -> dict[str, float]:
        """Return the stored form, whose keys never change."""
        return {"compile_s": self.compile_s, "train_s": self.train_s}
