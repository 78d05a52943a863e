"""Export of a policy as an ONNX model, which runs without JAX.

Each `_add_*` function adds the nodes of one step of `networks/`, and returns its output's name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from frozendict import frozendict
from onnx import TensorProto

from purejaxdqn.config.encoders import Convolution, get_convolution_name
from purejaxdqn.envs.actions import MASK_KEY
from purejaxdqn.envs.observations import LeafSpec, format_path
from purejaxdqn.errors import InputError
from purejaxdqn.networks.ensemble import PRIOR, Ensemble
from purejaxdqn.networks.heads import CategoricalHead, Head, QuantileHead, make_midpoints
from purejaxdqn.networks.iqn import ACTING_TAU_COUNT, ImplicitQuantileHead, embed_cosines
from purejaxdqn.networks.normalization import MAX_Z_SCORE, Normalizer
from purejaxdqn.networks.q_function import QFunction
from purejaxdqn.networks.q_network import Params, QNetwork
from purejaxdqn.networks.recurrent import GRU_CARRY, GRU_INPUT
from purejaxdqn.ops.layer_norm import NORM_EPSILON
from purejaxdqn.policy.onnx_graph import Graph


def export_onnx(
    q_function: QFunction,
    params: Params,
    graph_name: str,
    metadata: Mapping[str, str] = frozendict(),
) -> bytes:
    """Return `q_function` with one seed's `params` as a serialised ONNX model, with `metadata`.

    Raises:
        InputError: if the network is a custom one.
    """
    if not isinstance(q_function.network, QNetwork):
        raise InputError("only the built-in network can be exported, and not a custom one")
    graph, spec = Graph(), q_function.spec
    q = _add_q_values(graph, q_function, jax.device_get(params))
    if spec.has_masks:
        mask = graph.add_input(MASK_KEY, TensorProto.BOOL, [spec.num_actions])
        q = graph.add("Where", mask, q, np.float32(-np.inf))
    graph.add_output(q, "q_values", TensorProto.FLOAT, [spec.num_actions])
    if not spec.actions.is_index_space:
        table = spec.actions.table.astype(np.int64)
        action = graph.add("Gather", table, graph.add("ArgMax", q, axis=1, keepdims=0))
        graph.add_output(action, "action", TensorProto.INT64, table.shape[1:])
    return graph.serialize(graph_name, metadata)


def _add_q_values(graph: Graph, q_function: QFunction, params: Params) -> str:
    """Add the observation's inputs, and the equivalent of `QFunction.observe` and `compute_q`."""
    spec, normalizer = q_function.spec, q_function.normalizer
    input_shapes = jax.tree.leaves(spec.get_input_shapes(1))
    stored_shapes = jax.tree.leaves(spec.transition_shapes.obs)
    leaves = []
    for index, (path, leaf) in enumerate(spec.observations.by_path.items()):
        x = graph.add_input(format_path(path), TensorProto.FLOAT, leaf.shape)
        x = _add_preprocessing(graph, x, leaf)
        if q_function.stacks_frames:
            frame_count = stored_shapes[index].shape[0]
            x = _add_frame_stack(graph, x, frame_count, input_shapes[index].shape[1:])
        leaves.append(_add_normalization(graph, x, index, normalizer, params))

    encoder = q_function.network.encoder
    convolutions = [encoder.get_convolutions(x.shape[1:]) for x in input_shapes]

    def add_predictions(params: Params) -> str:
        features = [
            _add_encoder(graph, x, index, convolutions[index], params)
            for index, x in enumerate(leaves)
        ]
        return _add_network(graph, graph.add("Concat", *features, axis=1), q_function, params)

    def add_member_q(ensemble: Ensemble, member: int) -> str:
        member_params = ensemble.select_member(params, member)
        x = add_predictions(member_params)
        if ensemble.prior_scale:
            prior = add_predictions(member_params[PRIOR])
            x = graph.add("Add", x, graph.add("Mul", prior, np.float32(ensemble.prior_scale)))
        return _add_expectation(graph, x, ensemble.head)

    if isinstance(q_function, Ensemble):
        members = range(q_function.member_count)
        q = graph.add("Mean", *(add_member_q(q_function, member) for member in members))
    else:
        q = _add_expectation(graph, add_predictions(params), q_function.head)
    if normalizer.normalizes_reward:
        return graph.add("Mul", q, np.float32(normalizer.compute_reward_scale(params)))
    return q


def _add_network(graph: Graph, x: str, q_function: QFunction, params: Params) -> str:
    """Map the features `x` to one network's predictions, of shape (batch, actions, *atoms)."""
    network, encoder = q_function.network, q_function.encoder

    def add_layers(x: str, indices: range) -> str:
        return _add_hidden_layers(
            graph, x, [network.first_layer_index + i for i in indices], params
        )

    if encoder is not None:
        x = _add_hidden_layers(graph, x, range(len(encoder.hidden)), params)
        x = _add_gru(graph, x, encoder.unit_count, params)
    if isinstance(q_function.head, ImplicitQuantileHead):
        layers_before, layers_after = network.split_layers()
        x = _add_tau_embedding(graph, add_layers(x, layers_before), params)
        x = add_layers(x, layers_after)
    else:
        x = add_layers(x, range(len(network.hidden)))
    return _add_head(graph, _add_linear(graph, x, params["head"]), q_function)


def _add_preprocessing(graph: Graph, x: str, leaf: LeafSpec) -> str:
    """Add the equivalent of `LeafSpec.to_input`."""
    if leaf.counts is not None and not leaf.shape:
        category = graph.add("Sub", x, np.float32(leaf.start))
        return graph.add("OneHot", category, np.float32(leaf.counts), np.array([0, 1], np.float32))
    if leaf.counts is not None:
        element_indices, values = leaf.one_hot_columns
        x = graph.add("Gather", graph.add("Flatten", x), element_indices, axis=1)
        return graph.add("Cast", graph.add("Equal", x, np.float32(values)), to=TensorProto.FLOAT)
    if leaf.channels_first:
        x = graph.add("Reshape", x, np.array([0, -1, *leaf.shape[-2:]]))
        x = graph.add("Transpose", x, perm=[0, 2, 3, 1])
    if leaf.frames_first:
        x = graph.add("Transpose", x, perm=[0, 2, 3, 1, 4])
        x = graph.add("Reshape", x, np.array([0, 0, 0, leaf.shape[0] * leaf.shape[-1]]))
    return graph.add("Div", x, np.float32(255)) if leaf.storage_dtype == np.uint8 else x


def _add_frame_stack(graph: Graph, x: str, frame_count: int, stack_shape: Sequence[int]) -> str:
    """Map an encoded frame to the latest `frame_count`, concatenated to `stack_shape`."""
    *leading_shape, stack_size = stack_shape
    frame_size, ones = stack_size // frame_count, [1] * len(stack_shape)
    frame = graph.add("Reshape", x, np.array([0, *leading_shape, frame_size]))  # also of a scalar
    history = graph.read_state([*leading_shape, stack_size - frame_size])
    has_history = graph.read_state(ones)
    padding = graph.add("Tile", frame, np.array([*ones, frame_count - 1]))
    earlier = graph.add("Where", graph.add("Greater", has_history, np.float32(0)), history, padding)
    stack = graph.add("Concat", earlier, frame, axis=-1)
    graph.write_state(history, graph.add_slice(stack, frame_size, stack_size))
    graph.write_state(has_history, graph.add("Max", has_history, np.float32(1)))
    return stack


def _add_normalization(
    graph: Graph, x: str, leaf_index: int, normalizer: Normalizer, params: Params
) -> str:
    if leaf_index not in normalizer.leaf_indices:
        return x
    mean, std = normalizer.compute_mean_and_std(params, leaf_index)
    x = graph.add("Div", graph.add("Sub", x, mean), std)
    if normalizer.has_background(leaf_index):
        return x
    return graph.add("Clip", x, np.float32(-MAX_Z_SCORE), np.float32(MAX_Z_SCORE))


def _add_encoder(
    graph: Graph, x: str, leaf_index: int, convolutions: Sequence[Convolution], params: Params
) -> str:
    for index, (_, kernel_size, stride) in enumerate(convolutions):
        layer = params[get_convolution_name(leaf_index, index)]
        kernel, bias = np.asarray(layer["kernel"]), np.asarray(layer["bias"])
        # ONNX's convolution takes the channels before the height and width.
        kernel = kernel.reshape(*kernel_size, -1, len(bias)).transpose(3, 2, 0, 1)
        x = graph.add("Transpose", x, perm=[0, 3, 1, 2])
        x = graph.add("Relu", graph.add("Conv", x, kernel, bias, strides=[stride] * 2))
        x = graph.add("Transpose", x, perm=[0, 2, 3, 1])
    return graph.add("Flatten", x)


def _add_hidden_layers(graph: Graph, x: str, indices: Sequence[int], params: Params) -> str:
    for index in indices:
        x = _add_linear(graph, x, params[f"hidden_{index}"])
        if norm := params.get(f"norm_{index}"):
            x = graph.add(
                "LayerNormalization", x, norm["scale"], norm["bias"], epsilon=NORM_EPSILON
            )
        x = graph.add("Relu", x)
    return x


def _add_gru(graph: Graph, x: str, unit_count: int, params: Params) -> str:
    """Add the equivalent of `step_gru`, without the GRU operator, which fewer runtimes have."""

    def add_terms(x: str, layer: Params) -> list[str]:
        terms = _add_linear(graph, x, layer)
        starts = range(0, 3 * unit_count, unit_count)
        return [graph.add_slice(terms, start, start + unit_count) for start in starts]

    carry = graph.read_state([unit_count])
    input_reset, input_update, input_term = add_terms(x, params[GRU_INPUT])
    carry_reset, carry_update, carry_term = add_terms(carry, params[GRU_CARRY])
    reset = graph.add("Sigmoid", graph.add("Add", input_reset, carry_reset))
    update = graph.add("Sigmoid", graph.add("Add", input_update, carry_update))
    candidate = graph.add("Tanh", graph.add("Add", input_term, graph.add("Mul", reset, carry_term)))
    retained = graph.add("Mul", update, graph.add("Sub", carry, candidate))
    next_carry = graph.add("Add", candidate, retained)
    graph.write_state(carry, next_carry)
    return next_carry


def _add_tau_embedding(graph: Graph, x: str, params: Params) -> str:
    """Map (batch, features) to (batch × ACTING_TAU_COUNT, features), for IQN."""
    cosines = np.asarray(embed_cosines(make_midpoints(ACTING_TAU_COUNT).ravel()).T)
    embedding = graph.add("Relu", _add_linear(graph, cosines, params["embedding"]))
    merged = graph.add("Mul", graph.add("Unsqueeze", x, np.array([1])), embedding)
    return graph.add("Flatten", merged, axis=2)


def _add_linear(graph: Graph, x: Any, layer: Params) -> str:
    return graph.add("Gemm", x, layer["kernel"], layer["bias"])


def _add_head(graph: Graph, x: str, q_function: QFunction) -> str:
    """Map the last layer's output to predictions of shape (batch, actions, *atoms)."""
    head, num_actions = q_function.head, q_function.spec.num_actions
    is_dueling = q_function.network.dueling
    if isinstance(head, ImplicitQuantileHead):
        x = graph.add("Reshape", x, np.array([-1, ACTING_TAU_COUNT, num_actions + is_dueling]))
        x = graph.add("Transpose", x, perm=[0, 2, 1])
    else:
        x = graph.add("Reshape", x, np.array([0, num_actions + is_dueling, *head.shape]))
    if is_dueling:
        advantages = graph.add("Gather", x, np.arange(num_actions), axis=1)
        value = graph.add("Gather", x, np.array([num_actions]), axis=1)
        mean_advantage = graph.add("ReduceMean", advantages, axes=[1])
        x = graph.add("Sub", graph.add("Add", value, advantages), mean_advantage)
    return x


def _add_expectation(graph: Graph, x: str, head: Head) -> str:
    """Map the predictions `x` to Q-values of shape (batch, actions)."""
    if isinstance(head, CategoricalHead):
        return graph.add("MatMul", graph.add("Softmax", x), head.atoms)
    if isinstance(head, QuantileHead):
        return graph.add("ReduceMean", x, axes=[2], keepdims=0)
    return x
