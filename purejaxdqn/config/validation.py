"""The checks that involve several settings. `fields.py` validates each value by itself."""

from purejaxdqn.config.declarations import Settings
from purejaxdqn.config.update_schedule import make_update_schedule
from purejaxdqn.envs.registry import is_atari, is_atari_ram, is_custom
from purejaxdqn.errors import MAX_COUNT, MAX_FLOAT32, InputError

MAX_MEASUREMENTS = 1_000_000  # logged rows, or evaluations, per agent
MAX_ATARI_FRAME_STACK = 16  # a longer axis would not be read as the channels
MAX_ROLLOUT_SIZE = 2**20  # steps, summed over the environments


def check_consistency(settings: Settings) -> None:
    """Raise an `InputError` if `settings`, each valid by itself, cannot train together."""
    _check_dataset_settings(settings)
    if settings.pqn:
        _check_rollout_size(settings)
    _check_components_combine(settings)
    _check_learning_rates(settings)
    _check_support(settings)
    _check_update_count(settings)
    _check_measurement_count(settings)


def _reject(first: str, second: str, reason: str) -> None:
    raise InputError(f"{first} does not combine with {second}: {reason}")


def _check_dataset_settings(settings: Settings) -> None:
    if settings.pqn and (settings.offline or settings.dataset):
        _reject(
            "`pqn`",
            "`offline`" if settings.offline else "`dataset`",
            "PQN has no replay buffer, and its λ-returns need rollouts of the current policy",
        )
    if not settings.offline:
        if not settings.has_env:
            raise InputError("`env` none needs `offline`; set `env` to train online")
        if settings.dataset and settings.terminal_on_life_loss and is_atari(settings.env):
            _reject(
                "`dataset`",
                "`terminal_on_life_loss`",
                "a dataset does not record lives, so its targets would differ; disable the setting",
            )
        return
    if settings.noisy:
        _reject("`offline`", "`noisy`", "an offline agent does not explore")
    if settings.num_envs > 1:
        _reject("`offline`", f"`num_envs` {settings.num_envs:,}", "it collects no experience")
    if settings.backend == "triton":
        _reject("`offline`", "`backend` triton", "use `backend` xla")
    if not settings.has_score and (settings.log_info or settings.eval_env_params):
        name = "log_info" if settings.log_info else "eval_env_params"
        raise InputError(f"`{name}` needs an environment to evaluate in; set `env`")


def _check_rollout_size(settings: Settings) -> None:
    rollout_size = settings.num_envs * settings.rollout_steps
    max_size = min(settings.total_steps, MAX_ROLLOUT_SIZE)
    if rollout_size % settings.minibatches or rollout_size > max_size:
        raise InputError(
            f"a rollout has `num_envs` × `rollout_steps` = {rollout_size:,} steps, which must be "
            f"a multiple of `minibatches` {settings.minibatches:,}, and at most `total_steps` "
            f"{settings.total_steps:,} and {MAX_ROLLOUT_SIZE:,}"
        )


def _check_components_combine(settings: Settings) -> None:
    head = f"`head` {settings.head}"
    if settings.pqn:
        if settings.prioritized:
            _reject("`pqn`", "`prioritized`", "PQN has no replay buffer")
        if settings.n_step > 1:
            _reject("`pqn`", "`n_step`", "use `td_lambda` for multi-step returns")
        if settings.head != "scalar":
            _reject("`pqn`", head, "a λ-return is a scalar, not a distribution")
        if settings.munchausen:
            _reject("`pqn`", "`munchausen`", "PQN has no target network")
    if settings.noisy and settings.ensemble_size > 1:
        _reject("`noisy`", "`ensemble_size`", "each explores by sampling the weights; choose one")
    has_atari_frames = is_atari(settings.env) and not is_atari_ram(
        settings.env, settings.env_params
    )
    if has_atari_frames and settings.frame_stack > MAX_ATARI_FRAME_STACK:
        raise InputError(
            f"`frame_stack` must be at most {MAX_ATARI_FRAME_STACK} for Atari, "
            f"not {settings.frame_stack:,}"
        )
    if settings.munchausen and settings.head == "c51":
        _reject("`munchausen`", head, "use `head` quantile")
    if is_custom(settings.loss):
        if settings.munchausen:
            _reject("a custom loss", "`munchausen`", "each replaces the built-in loss")
        if settings.head != "scalar":
            _reject("a custom loss", head, "it receives scalar Q-values")


def _check_learning_rates(settings: Settings) -> None:
    """Reject a rate of 0 for the online network (`lr`) or the target network (`tau`)."""
    for name, rate in (("lr", settings.lr), ("tau", settings.tau)):
        if rate < 1 / MAX_FLOAT32:
            raise InputError(
                f"`{name}` must be above 0 in float32, not {rate:g}: nothing would be learned"
            )
    if settings.lr_end == 0 and 0 < settings.lr_decay_steps < settings.total_steps:
        raise InputError(
            "with `lr_end` 0, the learning rate would be 0 from `lr_decay_steps` "
            f"{settings.lr_decay_steps:,} to `total_steps` {settings.total_steps:,}; "
            "raise `lr_end` or `lr_decay_steps`"
        )


def _check_support(settings: Settings) -> None:
    v_min, v_max = settings.v_min, settings.v_max
    if v_min is not None and v_max is not None and v_min >= v_max:
        raise InputError(f"`v_min` {v_min:g} must be below `v_max` {v_max:g}")


def _check_update_count(settings: Settings) -> None:
    schedule, total_steps = make_update_schedule(settings), settings.total_steps
    if schedule.first_update_step > total_steps:  # for PQN, `_check_rollout_size` excludes this
        raise InputError(
            f"no update would ever happen: with `learning_starts` {schedule.learning_starts:,} "
            f"and `train_every` {schedule.train_every:,} the first is at step "
            f"{schedule.first_update_step:,}, after `total_steps` {total_steps:,}"
        )
    # The environments step together, so a run can exceed `total_steps` by `num_envs` - 1.
    round_count = (total_steps + schedule.num_envs - 1) // schedule.train_every
    if schedule.updates_per_round > 1 and round_count * schedule.updates_per_round > MAX_COUNT:
        source = "`epochs` × `minibatches` =" if settings.pqn else "`updates_per_round`"
        raise InputError(
            f"{source} {schedule.updates_per_round:,} would make more than "
            f"{MAX_COUNT:,} updates in `total_steps` {total_steps:,}"
        )


def _check_measurement_count(settings: Settings) -> None:
    for name, interval in (("log_every", settings.log_every), ("eval_every", settings.eval_every)):
        if 0 < interval * MAX_MEASUREMENTS < settings.total_steps:
            raise InputError(
                f"`{name}` {interval:,} would measure each agent more than "
                f"{MAX_MEASUREMENTS:,} times in `total_steps` {settings.total_steps:,}"
            )
