"""Frame stacks, the recurrent agent and the ensemble, through `run` and `resume`."""

import numpy as np
import pytest
from gym_envs import QUICK, Doors
from helpers import assert_same

from purejaxdqn import Config, InputError, evaluate, resume, run

EVERYTHING = QUICK.replace(
    total_steps=800, eval_every=400, log_every=400, frame_stack=2, recurrent=True, recurrent_size=4,
    sequence_length=4, burn_in=1, ensemble_size=2, num_envs=2,
)  # fmt: skip


def test_masked_gymnasium_run_learns_and_resumes_bitwise(tmp_path):
    expected = run(EVERYTHING, env=Doors, progress=False)

    # Each environment stops in the middle of an episode, so the policy's state must be restored.
    run(EVERYTHING, env=Doors, total_steps=402, out=tmp_path, keep_state=True, progress=False)
    result = resume(tmp_path, env=Doors, total_steps=800, progress=False)

    assert_same(result.params, expected.params)
    assert evaluate(result, episodes=2).eval_return.tolist() == [3]  # the best legal actions


def test_recurrent_agent_recalls_the_first_observation():
    config = Config.from_preset(
        env="MemoryChain-bsuite", recurrent=True, seeds=3, total_steps=8_000, eval_every=0,
        hidden=(8,), recurrent_size=8, sequence_length=8, burn_in=0, batch_size=64, train_every=8,
        lr=1e-2,
    )  # fmt: skip

    # Without memory, a seed answers all 20 episodes with probability 2 ** -20.
    np.testing.assert_array_equal(run(config, progress=False).eval_return, 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"burn_in": 2}, "`burn_in` would change nothing without `recurrent`"),
        ({"prior_scale": 2}, "`prior_scale` would change nothing with `ensemble_size` 1"),
        ({"recurrent": True, "backend": "triton"}, "triton does not support `recurrent`"),
    ],
)
def test_run_rejects_meaningless_combination(settings, message):
    with pytest.raises(InputError, match=message):
        run(Config(), **settings)
