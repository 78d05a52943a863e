"""Conservative Q-learning for discrete actions (Kumar et al., 2020, equation 4).

The penalty `logsumexp(Q(s, ·)) - Q(s, a)` lowers the Q-values of the actions that the data does not
take, whose errors no transition would correct. A distributional head is penalised on its mean.
"""

from typing import Any

import jax
from jax import Array

from purejaxdqn.algorithms.losses import (
    LossFunction,
    Networks,
    gather_action_values,
    mask_illegal_actions,
)
from purejaxdqn.networks.heads import Head, Loss
from purejaxdqn.replay.uniform import Batch

PENALTY_METRIC = "cql_penalty"


def add_conservative_penalty(td_loss: LossFunction, alpha: float) -> LossFunction:
    """Return `td_loss` plus `alpha` times the penalty, whose sum covers only the legal actions.

    The errors for prioritised replay stay those of `td_loss`. The mean penalty is logged as
    `PENALTY_METRIC`.
    """

    def compute_loss(networks: Networks, batch: Batch, head: Head) -> Loss:
        predictions = networks.online(batch.obs)

        def predict_online(obs: Any, *taus: Array) -> Array:
            # Both terms share one forward pass, and therefore one backward pass.
            return predictions if obs is batch.obs and not taus else networks.online(obs, *taus)

        loss = td_loss(networks._replace(online=predict_online), batch, head)
        q = mask_illegal_actions(head.compute_q(predictions), batch.mask)
        penalties = -gather_action_values(jax.nn.log_softmax(q, axis=0), batch.action)
        return loss._replace(
            losses=loss.losses + alpha * penalties,
            metrics={**loss.metrics, PENALTY_METRIC: penalties.mean()},
        )

    return compute_loss
