"""Play an ONNX policy in Gymnasium, without JAX, and print one JSON line.

usage: python exported_policy.py MODEL EPISODES
"""

import importlib.util
import json
import sys

import gymnasium
import numpy as np
import onnxruntime

if importlib.util.find_spec("jax"):
    sys.exit("JAX is installed; run this script in a virtual environment without it")

model, env = onnxruntime.InferenceSession(sys.argv[1]), gymnasium.make("CartPole-v1")
input_sizes = {node.name: node.shape[1] for node in model.get_inputs()}
stride = 4 // input_sizes["obs"]  # 2 omits the velocities
returns, observations, q_values = [], [], []
for episode in range(int(sys.argv[2])):
    (obs, _), done = env.reset(seed=episode), False
    returns.append(0.0)
    observations.append([])
    inputs = {name: np.zeros((1, size), np.float32) for name, size in input_sizes.items()}
    while not done:
        inputs["obs"] = obs[None, ::stride]
        (q,), *other_outputs = model.run(None, inputs)
        if "state" in inputs:
            inputs["state"] = other_outputs[-1]
        observations[-1].append(inputs["obs"][0].tolist())
        q_values.append(q.tolist())
        obs, reward, terminated, truncated, _ = env.step(int(q.argmax()))
        returns[-1] += float(reward)
        done = terminated or truncated
print(json.dumps({"returns": returns, "observations": observations, "q_values": q_values}))
