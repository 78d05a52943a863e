import pytest

from purejaxdqn.plotting import learning_curve


@pytest.fixture
def blank_learning_curve(monkeypatch):
    """Skips rendering `learning_curve.png`, which takes longer than a small run's training."""
    monkeypatch.setattr(learning_curve, "render_learning_curve", lambda result: b"")
