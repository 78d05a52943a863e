"""The settings' names in CleanRL, Stable-Baselines3, rejax, PureJaxRL and the papers."""

from collections.abc import Iterable

from purejaxdqn.errors import suggest_name

# For each setting, its space-separated aliases.
_ALIASES = {
    "seeds": "num_seeds n_seeds num_runs runs",
    "seed": "random_seed",
    "env": "env_id env_name environment",
    "env_params": "env_kwargs",
    "terminal_on_life_loss": "episodic_life life_loss zero_discount_on_life_loss",
    "log_info": "info_keywords",
    "total_steps": "total_timesteps timesteps n_timesteps max_timesteps training_steps steps",
    "num_envs": "n_envs envs",
    "hidden": "net_arch hidden_layer_sizes hidden_sizes hidden_size hidden_dim hidden_dims "
    "hidden_layers layers",
    "normalize_obs": "norm_obs normalize_observations normalize_observation normalise_obs",
    "normalize_reward": "norm_reward normalize_rewards scale_rewards normalise_reward",
    "layer_norm": "use_layer_norm",
    "atoms": "n_atoms num_atoms n_quantiles num_quantiles",
    "adam_eps": "adam_epsilon optimizer_epsilon",
    "lr": "learning_rate step_size lr_start",
    "lr_end": "final_lr end_lr min_lr lr_final",
    "max_grad_norm": "grad_clip clip_grad_norm gradient_clipping",
    "gamma": "discount discount_factor",
    "n_step": "n_steps multi_step update_horizon",
    "double": "ddqn double_dqn double_q",
    "target_every": "target_network_frequency target_update_interval target_update_freq "
    "target_update_period target_update",
    "tau": "target_tau",
    "buffer_size": "replay_size replay_capacity memory_size capacity",
    "batch_size": "buffer_batch_size minibatch_size batch",
    "learning_starts": "fill_buffer warmup_steps min_replay_size min_buffer_size",
    "train_every": "train_frequency train_freq training_interval update_period update_every",
    "updates_per_round": "gradient_steps num_epochs",
    "prioritized": "per prioritized_replay",
    "priority_alpha": "prioritized_replay_alpha per_alpha priority_exponent",
    "priority_beta": "prioritized_replay_beta per_beta",
    "eps_start": "start_e exploration_initial_eps epsilon_start",
    "eps_end": "end_e exploration_final_eps epsilon_finish epsilon_end eps_min epsilon_min",
    "eps_decay_steps": "epsilon_anneal_time epsilon_decay_steps exploration_steps",
    "dataset": "data dataset_id dataset_path",
    "cql_alpha": "min_q_weight conservative_weight",
    "held_out": "holdout validation_split test_size",
    "munchausen": "mdqn m_dqn",
    "minibatches": "num_minibatches n_minibatches",
    "epochs": "update_epochs n_epochs",
    "td_lambda": "lambda q_lambda",
    "init_from": "pretrained warm_start load_from",
    "noisy": "noisy_nets noisy_net",
    "frame_stack": "n_stack num_stack stack_size stack_num history_length",
    "recurrent": "gru rnn lstm drqn r2d2",
    "burn_in": "burn_in_length",
    "ensemble_size": "num_ensemble n_heads num_heads",
    "eval_every": "eval_freq eval_interval test_interval",
    "eval_episodes": "n_eval_episodes num_eval_episodes",
    "eval_epsilon": "eval_eps eps_eval epsilon_eval eval_exploration_epsilon",
}
# These names have no exact equivalent here, so a setting's name alone would mislead.
_ADVICE = {
    "exploration_fraction": "set `eps_decay_steps`, in steps and not as a fraction of the run",
    "eps_decay epsilon_decay": "ε decays linearly, over `eps_decay_steps` steps",
    "lr_decay lr_linear_decay anneal_lr": "set `lr_end`, to which the learning rate then decays",
    "polyak": "set `tau`, which is 1 - polyak",
    "log_interval": "set `log_every`, in steps and not in episodes",
    "c51 categorical distributional": "set `head` c51",
    "qr qrdqn qr_dqn quantile": "set `head` quantile",
    "iqn implicit": "set `head` iqn",
    "cql": "set `preset` offline",
    "rainbow": "set `preset` rainbow",
    "bootstrapped bootstrap": "set `preset` bootstrapped",
    "num_steps": "`total_steps` is the run's length, `train_every` the steps between updates, and "
    "`rollout_steps` the length of PQN's rollout",
    "max_episode_steps max_steps": "set `env_params` max_steps_in_episode=N",
}


def get_alias_hint(name: str) -> str:
    """Return "; " and a hint if `name` is another library's setting or flag, and otherwise ""."""
    name = name.lower().replace("-", "_").lstrip("_").removeprefix("no_")
    for setting, aliases in _ALIASES.items():
        if name in aliases.split():
            return f"; did you mean `{setting}`?"
    for aliases, advice in _ADVICE.items():
        if name in aliases.split():
            return f"; {advice}"
    return ""


def suggest_setting(name: str, valid_names: Iterable[str]) -> str:
    """Return "; " and a hint if `name` is an alias or misspells one of `valid_names`, else ""."""
    return get_alias_hint(name) or suggest_name(name, valid_names)
