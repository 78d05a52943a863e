"""The declaration of every setting. Flags, help and validation are generated from these fields."""

import dataclasses
import functools
import math
from typing import Any

from frozendict import frozendict

from purejaxdqn.config.env_params import validate_env_params
from purejaxdqn.config.fields import (
    Names,
    declare_fraction,
    declare_loss_switch,
    declare_optional_number,
    declare_setting,
    validate_dataset,
    validate_run_path,
)
from purejaxdqn.envs.registry import DEFAULT_ENV, EnvParams, resolve_env_id
from purejaxdqn.errors import InputError

MAX_SEED = 2**32 - 1
MAX_FRAME_STACK = 1_000
NO_ENV = "none"  # the `env` of an offline run without one; `env_params` then describes the spaces
DEFAULT_CQL_ALPHA = 0.03
DEFAULT_HELD_OUT = 0.1
ENV_SETTINGS = ("env", "eval_env")  # each is an id, an import path, or a custom object's name


class UnsetEnvId(str):
    """The declared default of `env`, which an offline run must not take for the user's choice."""


def _resolve_training_env_id(env_id: Any) -> str:
    is_none = isinstance(env_id, str) and env_id.lower() == NO_ENV
    return NO_ENV if is_none else resolve_env_id(env_id)


def _resolve_eval_env_id(env_id: Any) -> str:
    try:
        return resolve_env_id(env_id)
    except InputError as error:
        raise InputError(str(error).replace("`env`", "`eval_env`")) from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The value of every setting, as plain data. `Config` resolves and validates them.

    `resolve_config` derives the settings whose default is None from the others.
    """

    seeds: int = declare_setting(16, "run", "number of independent agents")
    seed: int = declare_setting(
        0,
        "run",
        "base seed; agent i's random numbers depend only on (seed, i)",
        low=0,
        high=MAX_SEED,
    )
    env: str = declare_setting(
        UnsetEnvId(DEFAULT_ENV),
        "run",
        "environment with discrete actions: a gymnax or Gymnasium id, or module:Name",
        validate=_resolve_training_env_id,
    )
    env_params: EnvParams = declare_setting(
        frozendict(),
        "run",
        "overrides of the environment's parameters",
        validate=validate_env_params,
    )
    drop_obs: Names = declare_setting(
        (), "run", "keys of a dict observation that the agent does not receive"
    )
    terminal_on_life_loss: bool = declare_setting(
        False, "run", "Atari: end the training targets at a lost life; scores remain whole games"
    )
    total_steps: int = declare_setting(200_000, "run", "environment steps per agent")
    num_envs: int = declare_setting(1, "run", "parallel environments per agent")
    init_from: str = declare_setting(
        None,
        "run",
        "directory of a finished run from which to initialise the weights",
        validate=validate_run_path,
        shown="none",
    )
    backend: str = declare_setting(
        "auto",
        "run",
        "compile the training loop with XLA, or into one Triton kernel for an NVIDIA GPU",
        names=("auto", "xla", "triton"),
    )

    network: str = declare_setting("built-in", None, "Q-network", names=("built-in",))
    hidden: tuple[int, ...] = declare_setting(
        (128, 128), "network", "sizes of the hidden ReLU layers"
    )
    encoder: str = declare_setting(
        "halving",
        "network",
        "convolutional encoder for image observations",
        names=("halving", "light", "nature"),
    )
    channels: int = declare_setting(
        16, "network", "filters in each convolution of the halving encoder"
    )
    normalize_obs: bool = declare_setting(
        False, "network", "standardise continuous observations by their running mean and variance"
    )
    subtract_background: bool = declare_setting(
        False, "network", "with --normalize-obs, use each pixel's mean and not each channel's"
    )
    layer_norm: bool = declare_setting(
        False, "network", "apply layer normalisation before each hidden layer's ReLU"
    )
    dueling: bool = declare_setting(
        False, "network", "dueling network: separate state value and advantages"
    )
    head: str = declare_setting(
        "scalar",
        "network",
        "output head: the expected return, or a distribution of returns",
        names=("scalar", "c51", "quantile", "iqn"),
    )
    atoms: int = declare_setting(
        51, "network", "number of atoms or quantiles of a distributional head", low=2, high=1_000
    )
    iqn_late_merge: bool = declare_setting(
        False,
        "network",
        "merge IQN's embedding after a single hidden layer, and not after the convolutions",
    )
    v_min: float | None = declare_optional_number(
        "network", "lower bound of C51's support", "derived from the environment and --gamma"
    )
    v_max: float | None = declare_optional_number(
        "network", "upper bound of C51's support", "derived from the environment and --gamma"
    )
    precision: str = declare_setting(
        "float32",
        "network",
        "precision of the wide matmuls in a gradient update",
        names=("float32", "tf32", "bfloat16"),
    )

    frame_stack: int = declare_setting(
        None,
        "memory",
        "number of latest observations that the network receives",
        high=MAX_FRAME_STACK,
        shown="4 for Atari's frames, otherwise 1",
    )
    recurrent: bool = declare_setting(
        False, "memory", "add a GRU before the last hidden layer, or after the only one"
    )
    recurrent_size: int = declare_setting(64, "memory", "units of the GRU")
    sequence_length: int = declare_setting(
        32,
        "memory",
        "trained steps of a replayed sequence; the batch size is rounded up to a multiple",
        high=10_000,
    )
    burn_in: int = declare_setting(
        8,
        "memory",
        "steps before those, which only refresh the GRU's stored state",
        low=0,
        high=10_000,
    )

    optimizer: str = declare_setting("adam", "learning", "optimiser", names=("adam", "rmsprop"))
    adam_eps: float = declare_setting(
        1e-8, "learning", "ε in the denominator of Adam's update", low=1e-20, high=1
    )
    loss: str = declare_setting("built-in", None, "loss function", names=("built-in",))
    lr: float = declare_setting(
        2.5e-4, "learning", "learning rate", low=0, high=math.inf, traced=True
    )
    lr_end: float = declare_setting(
        None,
        "learning",
        "final learning rate, after a linear decay",
        shown="0",
        low=0,
        high=math.inf,
        traced=True,
    )
    lr_decay_steps: int = declare_setting(
        None,
        "learning",
        "steps over which the learning rate decays",
        shown="the whole run if --lr-end is set, otherwise no decay",
        low=0,
        traced=True,
    )
    max_grad_norm: float = declare_setting(
        0.0,
        "learning",
        "clip gradients to this global norm; 0 disables clipping",
        low=0,
        high=math.inf,
    )
    normalize_reward: bool = declare_setting(
        False, "learning", "divide rewards by a running estimate of their scale"
    )
    huber: bool = declare_setting(
        False, "learning", "use the Huber loss for the scalar head, instead of the squared error"
    )
    gamma: float = declare_fraction(0.99, "learning", "discount factor")
    n_step: int = declare_setting(1, "learning", "length of the n-step return", high=1_000)
    double: bool = declare_loss_switch(
        "purejaxdqn.algorithms.losses:double_q_learning",
        "double DQN: the online network selects the TD target's action",
        default=True,
    )
    munchausen: bool = declare_loss_switch(
        "purejaxdqn.algorithms.munchausen:munchausen",
        "Munchausen DQN: add the action's scaled log-probability to the reward",
    )
    munchausen_alpha: float = declare_fraction(
        0.9, "learning", "scale of Munchausen's log-probability term", traced=False
    )
    munchausen_tau: float = declare_setting(
        0.03, "learning", "temperature of Munchausen's softmax policy", low=1e-6, high=1e6
    )
    target_every: int = declare_setting(
        500, "learning", "steps between updates of the target network", traced=True
    )
    tau: float = declare_fraction(
        1.0, "learning", "Polyak coefficient of a target update; 1 is a hard copy", traced=False
    )

    buffer_size: int = declare_setting(
        10_000, "replay", "capacity of the replay buffer, in transitions"
    )
    batch_size: int = declare_setting(128, "replay", "transitions per gradient update")
    learning_starts: int = declare_setting(
        10_000, "replay", "steps before gradient updates begin", low=0
    )
    train_every: int = declare_setting(10, "replay", "steps between rounds of gradient updates")
    updates_per_round: int = declare_setting(1, "replay", "gradient updates per round")
    prioritized: bool = declare_setting(
        False, "replay", "prioritised replay: sample transitions by their TD error"
    )
    priority_alpha: float = declare_fraction(0.6, "replay", "exponent of the priorities")
    priority_beta: float = declare_fraction(
        0.4, "replay", "initial exponent of the importance-sampling weights"
    )
    priority_beta_steps: int = declare_setting(
        200_000,
        "replay",
        "steps over which the importance-sampling exponent rises to 1",
        low=0,
        traced=True,
    )

    dataset: str = declare_setting(
        None,
        "logged data",
        "transitions that fill the replay buffer before training: a .npz file or a Minari id",
        validate=validate_dataset,
        shown="none",
    )
    offline: bool = declare_setting(
        False,
        "logged data",
        "train on the dataset alone; a step is one update, and the environment only evaluates",
    )
    cql_alpha: float = declare_setting(
        None,
        "logged data",
        "weight of conservative Q-learning's penalty on the actions that the data does not take",
        low=0,
        high=1e6,
        shown=f"{DEFAULT_CQL_ALPHA:g} with --offline, otherwise 0",
    )
    held_out: float = declare_setting(
        None,
        "logged data",
        "fraction of the dataset's episodes on which offline errors are measured, and not trained",
        low=0,
        high=1,
        shown=f"{DEFAULT_HELD_OUT:g} without --env, otherwise 0",
    )

    pqn: bool = declare_setting(
        False,
        "PQN",
        "PQN: regress on each rollout's λ-returns, with no replay buffer or target network",
    )
    rollout_steps: int = declare_setting(
        64, "PQN", "steps per environment in a rollout", high=10_000
    )
    epochs: int = declare_setting(4, "PQN", "epochs per rollout", high=1_000)
    minibatches: int = declare_setting(4, "PQN", "minibatches per epoch", high=10_000)
    td_lambda: float = declare_fraction(
        0.95,
        "PQN",
        "λ of the λ-return: 0 is one-step TD, and 1 bootstraps only at the rollout's end",
    )

    eps_start: float = declare_fraction(
        1.0, "exploration", "initial ε, the probability of a random action"
    )
    eps_end: float = declare_fraction(0.05, "exploration", "final ε, after a linear decay")
    eps_decay_steps: int = declare_setting(
        100_000, "exploration", "steps over which ε decays", low=0, traced=True
    )
    noisy: bool = declare_setting(
        False, "exploration", "NoisyNet: explore by noise on the weights, instead of ε-greedy"
    )

    ensemble_size: int = declare_setting(
        1,
        "exploration",
        "number of networks, of which one acts in each episode; the policy is their mean",
        high=1_000,
    )
    prior_scale: float = declare_setting(
        1.0,
        "exploration",
        "scale of the fixed random network that each member adds to its output",
        low=0,
        high=1e6,
    )

    log_every: int = declare_setting(
        2_000, "logging and evaluation", "steps between logged rows of metrics"
    )
    eval_every: int = declare_setting(
        20_000,
        "logging and evaluation",
        "steps between evaluations; 0 evaluates only at the end",
        low=0,
    )
    eval_episodes: int = declare_setting(20, "logging and evaluation", "episodes per evaluation")
    eval_epsilon: float = declare_fraction(
        0.0,
        "logging and evaluation",
        "probability of a random legal action in an evaluation; 0 is greedy",
        traced=False,
    )
    eval_env: str = declare_setting(
        None,
        "logging and evaluation",
        "environment of the evaluations, with the same spaces",
        validate=_resolve_eval_env_id,
        shown="the training environment",
    )
    eval_env_params: EnvParams = declare_setting(
        frozendict(),
        "logging and evaluation",
        "overrides of the environment's parameters in the evaluations",
        validate=functools.partial(validate_env_params, setting="eval_env_params"),
    )
    log_info: Names = declare_setting(
        (), "logging and evaluation", "keys of each episode's last info to average as metrics"
    )
    solved_at: float | None = declare_optional_number(
        "logging and evaluation",
        "mean return at which a seed counts as solved",
        "the environment's threshold, if it has one",
    )

    @property
    def has_iqn_merge_choice(self) -> bool:
        """Whether `iqn_late_merge` changes the network, provided that it has convolutions."""
        return self.head == "iqn" and len(self.hidden) == 1 and not self.recurrent

    @property
    def has_env(self) -> bool:
        """Whether `env` is an environment. Only an offline run can lack one."""
        return self.env != NO_ENV

    @property
    def has_score(self) -> bool:
        """Whether there is an environment for the evaluations."""
        return self.scored_env != NO_ENV

    @property
    def has_eval_env(self) -> bool:
        """Whether evaluation has another environment or other parameters than training."""
        return self.eval_env is not None or bool(self.eval_env_params)

    @property
    def scored_env(self) -> str:
        """The environment of the evaluations."""
        return self.eval_env or self.env

    @property
    def scored_env_params(self) -> EnvParams:
        """Its parameters: `eval_env_params`, over `env_params` unless `eval_env` is set."""
        inherited: EnvParams = self.env_params if self.eval_env is None else {}
        return validate_env_params({**inherited, **self.eval_env_params})


def get_offline_defaults(settings: Settings) -> dict[str, float]:
    """Return the defaults of `cql_alpha` and `held_out`, which depend on the other `settings`."""
    return {
        "cql_alpha": DEFAULT_CQL_ALPHA if settings.offline else 0.0,
        "held_out": 0.0 if settings.has_score else DEFAULT_HELD_OUT,
    }


SETTINGS = {field.name: field for field in dataclasses.fields(Settings)}
DEFAULTS = frozendict({name: field.default for name, field in SETTINGS.items()})
