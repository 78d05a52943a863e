"""The values of the presets, each with only those that differ from the defaults.

docs/performance.md has their scores, on seeds that were not used for tuning.
"""

from typing import Any, NamedTuple

from purejaxdqn.envs.registry import is_atari

Preset = dict[str, Any]  # values by setting name


def derive_schedules(total_steps: int) -> Preset:
    """Return schedules that span `total_steps`, and a replay buffer that holds every step."""
    return {
        "total_steps": total_steps,
        "buffer_size": total_steps,
        "lr_decay_steps": total_steps,
        "lr_end": 1e-5,
        "priority_beta_steps": total_steps,
        "learning_starts": 1_000,
        "log_every": total_steps // 100,
        "eval_every": total_steps // 10,
    }


_CARTPOLE = derive_schedules(50_000) | {
    "hidden": (32, 16),
    "layer_norm": True,
    "dueling": True,
    "n_step": 16,
    "gamma": 0.993,
    "lr": 3e-2,
    "buffer_size": 25_000,
    "batch_size": 32,
    "train_every": 20,
    "target_every": 120,
    "eps_end": 0.18,
    "eps_decay_steps": 8_000,
    "log_every": 2_000,
    "eval_every": 10_000,
}
_ACROBOT = derive_schedules(100_000) | {
    "hidden": (256, 32),
    "layer_norm": True,
    "dueling": True,
    "n_step": 2,
    "gamma": 0.995,
    "lr": 7e-3,
    "train_every": 2,
    "target_every": 150,
    "eps_end": 0.15,
    "eps_decay_steps": 8_000,
}
# Random actions never reach the goal. Optimistic initial Q-values do, so ε decays quickly.
_MOUNTAIN_CAR = derive_schedules(120_000) | {
    "hidden": (64, 64),
    "layer_norm": True,
    "dueling": True,
    "n_step": 5,
    "gamma": 0.98,
    "huber": True,
    "lr": 4e-3,
    "batch_size": 64,
    "train_every": 4,
    "target_every": 150,
    "eps_end": 0.02,
    "eps_decay_steps": 5_000,
}
_SNAKE = derive_schedules(1_000_000) | {
    "hidden": (128,),
    "dueling": True,
    "n_step": 3,
    "huber": True,
    "lr": 1e-3,
    "lr_end": 1e-4,
    "buffer_size": 100_000,
    "batch_size": 64,
    "learning_starts": 5_000,
    "train_every": 16,
    "target_every": 1_000,
    "eps_end": 0.01,
    "eps_decay_steps": 100_000,
}
MINATAR = derive_schedules(2_000_000) | {
    "num_envs": 32,
    "hidden": (128,),
    "layer_norm": True,
    "dueling": True,
    "head": "c51",
    "atoms": 31,
    "n_step": 3,
    "huber": True,  # used only if the scalar head overrides C51
    "lr": 1e-3,
    "buffer_size": 100_000,
    "batch_size": 64,
    "learning_starts": 20_000,
    "train_every": 32,
    "target_every": 1_000,
    "eps_end": 0.005,
    "eps_decay_steps": 100_000,
}
ATARI = derive_schedules(800_000) | {
    "seeds": 2,
    "num_envs": 8,
    "encoder": "light",
    "hidden": (256,),
    "normalize_obs": True,  # otherwise the static background dominates the moving objects
    "layer_norm": True,
    "dueling": True,
    "head": "c51",
    "n_step": 5,
    "huber": True,  # used only if the scalar head overrides C51
    "lr": 5e-4,
    "buffer_size": 100_000,
    "batch_size": 32,
    "learning_starts": 10_000,
    "train_every": 8,
    "target_every": 2_000,
    "eps_end": 0.005,
    "eps_decay_steps": 50_000,
    "eval_every": 0,  # training returns already cover whole games, and an evaluation takes minutes
}
GENERIC = derive_schedules(200_000) | {
    "hidden": (128, 128),
    "layer_norm": True,
    "dueling": True,
    "normalize_obs": True,
    "normalize_reward": True,
    "n_step": 3,
    "gamma": 0.995,
    "huber": True,
    "lr": 3e-3,
    "batch_size": 128,
    "train_every": 8,
    "target_every": 200,
    "eps_end": 0.05,
    "eps_decay_steps": 50_000,
}
_LUNAR_LANDER = GENERIC | derive_schedules(300_000)
TUNED = {
    "CartPole-v1": _CARTPOLE,
    "Acrobot-v1": _ACROBOT,
    "MountainCar-v0": _MOUNTAIN_CAR,
    "LunarLander-v3": _LUNAR_LANDER,
    "Snake-misc": _SNAKE,
}

NATURE: Preset = {  # Mnih et al., 2015; atari_presets.py adds the game's rules
    "seeds": 1,
    "total_steps": 50_000_000,
    "num_envs": 4,
    "encoder": "nature",
    "hidden": (512,),
    "optimizer": "rmsprop",
    "huber": True,
    "double": False,
    "buffer_size": 1_000_000,
    "batch_size": 32,
    "learning_starts": 50_000,
    "train_every": 4,
    "target_every": 10_000,
    "eps_end": 0.1,
    "eps_decay_steps": 1_000_000,
    "log_every": 250_000,
    "eval_every": 0,
    "eval_episodes": 30,
    "eval_epsilon": 0.05,
}

RAINBOW = {
    "dueling": True,
    "prioritized": True,
    "priority_alpha": 0.5,
    "noisy": True,
    "head": "c51",
}
RAINBOW_CARTPOLE = {
    "hidden": (32, 32),
    "n_step": 10,
    "gamma": 0.997,
    "lr": 2e-2,
    "buffer_size": 50_000,
    "batch_size": 64,
    "train_every": 5,
    "target_every": 200,
}

# IQN evaluates each transition at every quantile fraction, so it uses fewer of both.
IQN = {"atoms": 8, "batch_size": 32}
TUNED_IQN: dict[str, Preset] = {
    "CartPole-v1": {"hidden": (32, 32), "normalize_reward": True, "lr": 1e-2},
    "Acrobot-v1": {
        "hidden": (64, 64),
        "normalize_obs": True,
        "normalize_reward": True,
        "n_step": 5,
        "gamma": 0.99,
        "lr": 1.5e-3,
        "train_every": 4,
        "eps_decay_steps": 30_000,
    },
}


def make_pqn_preset(total_steps: int, **overrides: Any) -> Preset:
    return {
        "pqn": True,
        "total_steps": total_steps,
        "lr_decay_steps": total_steps,
        "lr_end": 1e-5,
        "log_every": total_steps // 50,
        "eval_every": total_steps // 10,
        "layer_norm": True,
        "max_grad_norm": 10.0,
    } | overrides


PQN_GENERIC = make_pqn_preset(
    512_000,
    hidden=(64, 64),
    normalize_obs=True,
    normalize_reward=True,
    num_envs=32,
    rollout_steps=32,
    epochs=4,
    minibatches=8,
    td_lambda=0.9,
    lr=2e-3,
    eps_end=0.05,
    eps_decay_steps=100_000,
)
PQN_MINATAR = make_pqn_preset(  # the settings of Gallici et al. (2025)
    10_240_000,
    hidden=(128,),
    num_envs=128,
    rollout_steps=32,
    epochs=2,
    minibatches=32,
    td_lambda=0.65,
    lr=5e-4,
    eps_end=0.05,
    eps_decay_steps=1_024_000,
)
PQN_ATARI = (
    PQN_MINATAR
    | {name: ATARI[name] for name in ("seeds", "encoder", "hidden", "normalize_obs", "eval_every")}
    | {"num_envs": 32, "minibatches": 8}  # the same batch size; the rollout fits in memory
)


class EnvPresets(NamedTuple):
    """The presets of one environment."""

    dqn: Preset
    pqn: Preset
    has_images: bool = False

    @property
    def is_generic(self) -> bool:
        """Whether `dqn` is the preset of every environment that has no tuned one."""
        return self.dqn is GENERIC


def get_env_presets(env: str) -> EnvPresets:
    """Return the presets of the environment id `env`."""
    if is_atari(env):
        return EnvPresets(ATARI, PQN_ATARI, has_images=True)
    if env.endswith("-MinAtar") or env == "Snake-misc":
        return EnvPresets(TUNED.get(env, MINATAR), PQN_MINATAR, has_images=True)
    return EnvPresets(TUNED.get(env, GENERIC), PQN_GENERIC)
