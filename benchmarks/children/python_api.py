"""Time `run` or `jit(vmap(make_train(config)))`, and print one JSON line.

usage: python python_api.py CONFIG_JSON run|vmap

It uses only public names, because `speed against` runs it on earlier commits too.
"""

import json
import sys
from typing import Any

import jax
import numpy as np
from timing import time_train_function

import purejaxdqn

config = purejaxdqn.Config(**json.loads(sys.argv[1]))
result: Any
if sys.argv[2] == "run":
    result = purejaxdqn.run(config, progress=False)
    timing = {"compile_s": result.timing.compile_s, "train_s": result.timing.train_s}
else:
    keys = jax.random.split(jax.random.key(0), config.seeds)
    result, timing = time_train_function(purejaxdqn.make_train(config), keys)
counts = {name: int(np.max(getattr(result, name))) for name in ("env_steps", "updates")}
print(json.dumps(timing | counts))
