"""`adam_eps` reaches the optimiser."""

import numpy as np
import pytest
from algorithm_helpers import jit_unoptimized, make_agent

from purejaxdqn import Config, InputError, run


@pytest.mark.parametrize(("settings", "eps"), [({}, 1e-8), ({"adam_eps": 1.5e-4}, 1.5e-4)])
def test_first_update_divides_by_gradient_plus_eps(settings, eps):
    optimizer = make_agent(Config(**settings)).make_optimizer(0.1)
    gradients = np.float32([1e-8, 1e-4, 1])
    updates, _ = jit_unoptimized(lambda x: optimizer.update(x, optimizer.init(x)))(gradients)
    np.testing.assert_allclose(updates, -0.1 * gradients / (gradients + eps), rtol=1e-4)


def test_setting_is_rejected_with_another_optimizer():
    with pytest.raises(InputError, match="`adam_eps` would change nothing without `optimizer`"):
        run(Config(optimizer="rmsprop"), adam_eps=1e-4)
