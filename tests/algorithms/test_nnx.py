"""A custom network in Flax NNX."""

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import SMALL, assert_same

from purejaxdqn import InputError, load_policy, make_trainer, resume, run


class Mlp(nnx.Module):
    def __init__(self, *, rngs, activation=nnx.relu):
        self.layers = nnx.List([nnx.Linear(4, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)])
        self.activation = activation

    def __call__(self, obs):
        return self.layers[1](self.activation(self.layers[0](obs)))


def test_nnx_run_resumes_and_loads(tmp_path):
    first = run(SMALL, network=Mlp, out=tmp_path, keep_state=True, progress=False)
    result = resume(tmp_path, total_steps=2_500, network=Mlp, progress=False)
    assert result.config.network == "own:Mlp"
    kernels = [x.params["layers"]["0"]["kernel"] for x in (first, result)]
    assert not np.allclose(*kernels)

    policy = load_policy(tmp_path, 1, network=lambda generators: Mlp(rngs=generators))
    hidden, head = (policy.params["layers"][index] for index in "01")
    obs = np.float32([0.1, -0.2, 0.05, 0.3])
    expected = (
        np.maximum(obs @ hidden["kernel"] + hidden["bias"], 0) @ head["kernel"] + head["bias"]
    )
    np.testing.assert_allclose(policy.q_values(obs), expected, rtol=1e-5)
    with pytest.raises(InputError, match="contradicts the run"):
        load_policy(tmp_path, network=lambda rngs: Mlp(rngs=rngs, activation=nnx.tanh))


def test_initial_weights_depend_on_key_only():
    keys = jax.vmap(jax.random.key)(np.array([0, 1, 0]))
    kernels = jax.vmap(make_trainer(SMALL, network=Mlp).init)(keys).params["layers"]["0"]["kernel"]
    assert_same(kernels[0], kernels[2])
    assert not np.allclose(kernels[0], kernels[1])


@pytest.mark.parametrize(
    ("make_network", "message"),
    [
        (lambda: Mlp(rngs=nnx.Rngs(0)), r"lambda rngs: Mlp\(\.\.\., rngs=rngs\)"),
        (lambda: lambda rngs: nnx.BatchNorm(4, rngs=rngs), "must be nnx.Param, but it has .*mean"),
        (lambda: lambda rngs: nnx.Linear(4, 3, rngs=rngs), r"must return shape \(3, 2\)"),
        (lambda: lambda rngs: 3, "from an nnx.Rngs, not int"),
        (lambda: nnx.Linear, "in_features"),
    ],
)
def test_invalid_nnx_network_is_rejected(make_network, message):
    with pytest.raises(InputError, match=message):
        make_trainer(SMALL, network=make_network())
