"""The dependencies between settings: which settings have no effect, given the others."""

from collections.abc import Collection
from typing import NamedTuple

from purejaxdqn.config.declarations import Settings
from purejaxdqn.config.update_schedule import OFFLINE_COUNTS, REPLAY_SCHEDULE_SETTINGS
from purejaxdqn.envs.registry import is_atari, is_custom


class Rule(NamedTuple):
    """A condition under which some settings have no effect."""

    unused: tuple[str, ...]  # the settings that have no effect
    disabled_by: tuple[str, ...]  # the settings on which the condition depends
    applies: bool  # whether the condition holds
    reason: str  # completes the sentence "`name` would change nothing ..."


def get_unused_reason(
    setting: str,
    config: Settings,
    has_images: bool = True,
    has_fixed_learning_rate: bool = False,
    has_continuous_leaves: bool = True,
) -> str | None:
    """Return why `setting` has no effect, such as "with `noisy`", or None if it has one.

    Args:
        setting: the name of the setting.
        config: the values of all settings.
        has_images: whether the observation contains an image.
        has_fixed_learning_rate: whether a custom optimiser has its learning rate built in.
        has_continuous_leaves: whether any leaf of the observation is continuous.
    """
    rules = _make_rules(config, has_images, has_fixed_learning_rate, has_continuous_leaves)
    rule = _find_rule(setting, rules)
    return None if rule is None else rule.reason


def is_disabled_by(setting: str, other_settings: Collection[str], config: Settings) -> bool:
    """Return whether `setting` has no effect in `config` because of any of `other_settings`."""
    rule = _find_rule(setting, _make_rules(config))
    return rule is not None and any(name in other_settings for name in rule.disabled_by)


def _find_rule(setting: str, rules: list[Rule]) -> Rule | None:
    """Return the first of `rules` that disables `setting`."""
    return next((rule for rule in rules if rule.applies and setting in rule.unused), None)


def _make_rules(
    config: Settings,
    has_images: bool = True,
    has_fixed_learning_rate: bool = False,
    has_continuous_leaves: bool = True,
) -> list[Rule]:
    return [
        Rule(
            unused=("eps_start", "eps_end", "eps_decay_steps"),
            disabled_by=("offline",),
            applies=config.offline,
            reason="with `offline`, which does not explore",
        ),
        Rule(
            unused=tuple(OFFLINE_COUNTS),
            disabled_by=("offline",),
            applies=config.offline,
            reason="with `offline`, where each step is one update on `dataset`",
        ),
        Rule(
            unused=("held_out",),
            disabled_by=("offline",),
            applies=not config.offline,
            reason="without `offline`",
        ),
        Rule(
            unused=("eval_every", "eval_episodes", "eval_epsilon", "solved_at"),
            disabled_by=("env",),
            applies=not config.has_score,
            reason="without `env`",
        ),
        Rule(
            unused=("terminal_on_life_loss",),
            disabled_by=("env",),
            applies=not is_atari(config.env),
            reason="because `env` is not an Atari game, such as ALE/Breakout-v5",
        ),
        Rule(
            unused=("terminal_on_life_loss",),
            disabled_by=("offline",),
            applies=config.offline,
            reason="with `offline`, because `dataset` does not record lives",
        ),
        Rule(
            unused=("adam_eps",),
            disabled_by=("optimizer",),
            applies=config.optimizer != "adam",
            reason="without `optimizer` adam",
        ),
        Rule(
            unused=("priority_alpha", "priority_beta", "priority_beta_steps"),
            disabled_by=("prioritized",),
            applies=not config.prioritized,
            reason="without `prioritized`",
        ),
        Rule(
            unused=("priority_beta", "priority_beta_steps"),
            disabled_by=("priority_alpha",),
            applies=config.priority_alpha == 0,
            reason="with `priority_alpha` 0",
        ),
        Rule(
            unused=("priority_beta",),
            disabled_by=("priority_beta_steps",),
            applies=config.priority_beta_steps == 0,
            reason="with `priority_beta_steps` 0",
        ),
        Rule(
            unused=("eps_start", "eps_end", "eps_decay_steps"),
            disabled_by=("noisy",),
            applies=config.noisy,
            reason="with `noisy`",
        ),
        Rule(
            unused=("eps_start",),
            disabled_by=("eps_decay_steps",),
            applies=config.eps_decay_steps == 0,
            reason="with `eps_decay_steps` 0",
        ),
        Rule(
            unused=("eps_decay_steps",),
            disabled_by=("eps_start", "eps_end"),
            applies=config.eps_start == config.eps_end,
            reason="with `eps_start` equal to `eps_end`",
        ),
        Rule(
            unused=("lr", "lr_end"),
            disabled_by=("optimizer",),
            applies=has_fixed_learning_rate,
            reason="with an optimiser whose learning rate is fixed",
        ),
        Rule(
            unused=("lr_end",),
            disabled_by=("lr_decay_steps",),
            applies=config.lr_decay_steps == 0,
            reason="with `lr_decay_steps` 0",
        ),
        Rule(
            unused=("lr_decay_steps",),
            disabled_by=("lr", "lr_end"),
            applies=config.lr_decay_steps > 0 and config.lr == config.lr_end,
            reason="with `lr` equal to `lr_end`",
        ),
        Rule(
            unused=("rollout_steps", "epochs", "minibatches", "td_lambda"),
            disabled_by=("pqn",),
            applies=not config.pqn,
            reason="without `pqn`",
        ),
        Rule(
            unused=REPLAY_SCHEDULE_SETTINGS,
            disabled_by=("pqn",),
            applies=config.pqn,
            reason="with `pqn`, which uses `rollout_steps`, `epochs` and `minibatches`",
        ),
        Rule(
            unused=("double", "target_every", "tau"),
            disabled_by=("pqn",),
            applies=config.pqn,
            reason="with `pqn`, which has no target network",
        ),
        Rule(
            unused=("recurrent_size", "sequence_length", "burn_in"),
            disabled_by=("recurrent",),
            applies=not config.recurrent,
            reason="without `recurrent`",
        ),
        Rule(
            unused=("sequence_length", "burn_in"),
            disabled_by=("pqn",),
            applies=config.pqn,
            reason="with `pqn`, which trains on the rollout; set `rollout_steps`",
        ),
        Rule(
            unused=("prior_scale",),
            disabled_by=("ensemble_size",),
            applies=config.ensemble_size == 1,
            reason="with `ensemble_size` 1",
        ),
        Rule(
            unused=("munchausen_alpha", "munchausen_tau"),
            disabled_by=("munchausen",),
            applies=not config.munchausen,
            reason="without `munchausen`",
        ),
        Rule(
            unused=("double",),
            disabled_by=("munchausen",),
            applies=config.munchausen,
            reason="with `munchausen`, whose target takes no maximum",
        ),
        Rule(
            unused=("double", "huber"),
            disabled_by=("loss",),
            applies=is_custom(config.loss),
            reason="with a custom loss",
        ),
        Rule(
            unused=("atoms",),
            disabled_by=("head",),
            applies=config.head == "scalar",
            reason="with `head` scalar",
        ),
        Rule(
            unused=("iqn_late_merge",),
            disabled_by=("head", "hidden", "recurrent"),
            applies=not config.has_iqn_merge_choice,
            reason="except with `head` iqn, one `hidden` layer and no `recurrent`",
        ),
        Rule(
            unused=("huber",),
            disabled_by=("head",),
            applies=config.head != "scalar",
            reason=f"with `head` {config.head}",
        ),
        Rule(
            unused=("normalize_reward",),
            disabled_by=("head",),
            applies=config.head == "c51",
            reason="with `head` c51",
        ),
        Rule(
            unused=("v_min", "v_max"),
            disabled_by=("head",),
            applies=config.head != "c51",
            reason="without `head` c51",
        ),
        Rule(
            unused=("hidden", "encoder", "channels"),
            disabled_by=("network",),
            applies=is_custom(config.network),
            reason="with a custom network",
        ),
        Rule(
            unused=("encoder", "channels", "subtract_background", "iqn_late_merge"),
            disabled_by=("env",),
            applies=not has_images,
            reason="because `env` has no image observations",
        ),
        Rule(
            unused=("channels",),
            disabled_by=("encoder",),
            applies=config.encoder != "halving",
            reason=f"with `encoder` {config.encoder}",
        ),
        Rule(
            unused=("subtract_background",),
            disabled_by=("normalize_obs",),
            applies=not config.normalize_obs,
            reason="without `normalize_obs`",
        ),
        Rule(
            unused=("normalize_obs",),
            disabled_by=("env",),
            applies=not has_continuous_leaves,
            reason="because `env` has only boolean and categorical observations",
        ),
        Rule(
            unused=("layer_norm",),
            disabled_by=("hidden",),
            applies=not config.hidden,
            reason="with no `hidden` layers",
        ),
    ]
