"""A worker process sees every change that the script made to the environment's modules."""

import importlib
import sys
import time

import gymnasium
import pandas as pd
import pytest
from gym_envs import QUICK

from purejaxdqn import run
from purejaxdqn.envs.gymnasium.concurrency import MIN_CPU_SECONDS
from purejaxdqn.runtime import machine

# Each term of the reward is 0 on import. Only an episode's last step pays their sum, so the short
# trial episodes that compare a worker with its parent cannot detect a difference.
MARKET_SOURCE = """
import dataclasses, enum, functools, os, threading
import gymnasium, numpy as np, pandas as pd
from market_data import TABLE

LOCK = threading.Lock()
PRICES = pd.Series([0.0])
WALL = object()
GRID = []

class Side(enum.Enum):
    BUY = 1

@dataclasses.dataclass
class Settings:
    fee: float = 0.0

@functools.cache
def get_settings():
    return Settings()

def get_tax(rate=0):
    return rate

def get_bonus():
    return 0

def get_discount():
    return 0

def make_counter():
    count = 0
    def increment(amount):
        nonlocal count
        count += amount
        return count
    return increment

increment = make_counter()

class Market(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float32)
    action_space = gymnasium.spaces.Discrete(2)
    _margin = 0

    def __init__(self, subsidy=0):
        self.subsidy = subsidy

    def reset(self, seed=None, options=None):
        self.step_count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        is_done = self.step_count == 30
        return np.zeros(1, np.float32), self.sum_terms() if is_done else 0.0, is_done, False, {}

    def sum_terms(self):
        import market_lazy
        open(f"{os.getpid()}.pid", "w").close()
        return (
            PRICES.iloc[0] + TABLE["rebate"] + self._margin + get_tax() + get_bonus() + increment(0)
            + get_settings().fee + market_lazy.INTEREST + self.subsidy + 512 * GRID.count(WALL)
            + get_discount()
        )

gymnasium.register("Market-v0", Market)
"""
CONFIG = QUICK.replace(seeds=2, total_steps=200, eval_every=0)


@pytest.fixture
def market(tmp_path, monkeypatch):
    sources = {"market": MARKET_SOURCE, "market_data": "TABLE = {}", "market_lazy": "INTEREST = 0"}
    for name, source in sources.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "get_cpu_count", lambda: 2)
    importlib.import_module("market_data").TABLE["rebate"] = 0
    yield importlib.import_module("market")
    del gymnasium.registry["Market-v0"]
    for name in sources:
        sys.modules.pop(name, None)


def test_worker_matches_parent_after_every_kind_of_change(market, tmp_path, caplog):
    market.PRICES = pd.Series([1.0])
    market.TABLE["rebate"] = 2
    market.Market._margin = 4
    market.get_tax.__defaults__ = (8,)
    market.get_bonus = lambda: 16
    market.increment(32)
    market.get_settings().fee = 64
    importlib.import_module("market_lazy").INTEREST = 128
    gymnasium.spec("Market-v0").kwargs["subsidy"] = 256
    market.GRID.append(market.WALL)
    # The worker imports the edited file, but must run the code that the parent imported.
    function_header = "def get_discount():\n    return "
    edited_source = MARKET_SOURCE.replace(f"{function_header}0", f"{function_header}1024")
    assert edited_source != MARKET_SOURCE
    (tmp_path / "market.py").write_text(edited_source)

    result = run(CONFIG, env=lambda: gymnasium.make("Market-v0"), progress=False)
    assert result.eval_return.tolist() == [1023, 1023]
    assert len(list(tmp_path.glob("*.pid"))) == 2
    assert not caplog.text


def test_instances_in_a_workers_worker_see_a_module_imported_later(market, tmp_path, monkeypatch):
    class SlowMarket(market.Market):
        def step(self, action):
            end_time = time.thread_time() + MIN_CPU_SECONDS
            while time.thread_time() < end_time:
                pass
            return super().step(action)

        def reset(self, seed=None, options=None):
            self.is_in_trial = seed < 100
            return super().reset()

        def sum_terms(self):
            return 0 if self.is_in_trial else super().sum_terms()

    monkeypatch.setattr(machine, "get_cpu_count", lambda: 4)
    importlib.import_module("market_lazy").INTEREST = 128
    result = run(CONFIG.replace(num_envs=2, hidden=()), env=SlowMarket, progress=False)
    assert result.metrics.episode_return[:, -1].tolist() == [128, 128]
    assert result.eval_return.tolist() == [128, 128]
    assert len(list(tmp_path.glob("*.pid"))) == 4


def test_unpicklable_global_keeps_all_seeds_in_one_process(market, tmp_path, caplog):
    market.PRICES, market.FEED = pd.Series([1.0]), (price for price in range(3))
    assert run(CONFIG, env=market.Market, progress=False).eval_return.tolist() == [1, 1]
    assert len(list(tmp_path.glob("*.pid"))) == 1
    assert "market.FEED cannot be pickled" in caplog.text
