import pytest


class TrainingStartedError(Exception):
    """Raised instead of compiling. Its argument is the `Config` of the program."""


@pytest.fixture
def config_probe(command, monkeypatch):
    """A function that returns the `Config` with which a call, or a command line, would train."""

    def raise_config(program, *_):
        raise TrainingStartedError(program.config)

    monkeypatch.setattr("purejaxdqn.runtime.trainer.compile_for_group", raise_config)

    def capture_config(target):
        with pytest.raises(TrainingStartedError) as raised:
            if callable(target):
                target()
            else:
                _, _, stderr = command(*target.split())
                pytest.fail(f"the command exited before training: {stderr}")
        return raised.value.args[0]

    return capture_config
