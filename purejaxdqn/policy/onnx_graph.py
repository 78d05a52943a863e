"""A builder of ONNX graphs whose inputs and outputs have a leading batch axis."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, checker, helper, numpy_helper

import purejaxdqn
from purejaxdqn.policy.metadata import NEXT_STATE, STATE

# The first opset with LayerNormalization. onnx's defaults can be newer than onnxruntime supports.
OPSET, IR_VERSION = 17, 8


class Graph:
    """The nodes, constants, inputs and outputs of an ONNX graph under construction.

    All that the model keeps between steps is packed in one input, `STATE`, and one output.
    """

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.state_size = 0
        self._next_state: dict[str, str] = {}  # by the result of `read_state`, in column order

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output's name. Each input is such a name, or a constant."""
        names = [x if isinstance(x, str) else self._add_constant(x) for x in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_slice(self, x: str, start: int, stop: int) -> str:
        """Add `x[..., start:stop]`, and return its name."""
        return self.add("Slice", x, *np.array([[start], [stop], [-1]]))

    def add_input(self, name: str, dtype: int, example_shape: Sequence[int]) -> str:
        """Declare the input `name` of shape (batch, *example_shape), and return `name`."""
        self.inputs.append(helper.make_tensor_value_info(name, dtype, ["batch", *example_shape]))
        return name

    def add_output(self, x: str, name: str, dtype: int, example_shape: Sequence[int]) -> None:
        """Declare `x`, of shape (batch, *example_shape), as the output `name`."""
        self.nodes.append(helper.make_node("Identity", [x], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, dtype, ["batch", *example_shape]))

    def read_state(self, example_shape: Sequence[int]) -> str:
        """Add a variable of shape (batch, *example_shape) that is 0 at an episode's first step."""
        start, self.state_size = self.state_size, self.state_size + math.prod(example_shape)
        columns = self.add_slice(STATE, start, self.state_size)
        variable = self.add("Reshape", columns, np.array([0, *example_shape]))
        self._next_state[variable] = columns
        return variable

    def write_state(self, variable: str, x: str) -> None:
        """Make `x` the next step's value of `variable`, which is a result of `read_state`."""
        self._next_state[variable] = self.add("Flatten", x)

    def serialize(self, name: str, metadata: Mapping[str, str]) -> bytes:
        """Finish the graph, and return it as a checked model with this `name` and `metadata`."""
        if self.state_size:
            next_state = self.add("Concat", *self._next_state.values(), axis=1)
            self.add_input(STATE, TensorProto.FLOAT, [self.state_size])
            self.add_output(next_state, NEXT_STATE, TensorProto.FLOAT, [self.state_size])
        model = helper.make_model(
            helper.make_graph(self.nodes, name, self.inputs, self.outputs, self.constants),
            ir_version=IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="purejaxdqn",
            producer_version=purejaxdqn.__version__,
        )
        helper.set_model_props(model, dict(metadata))
        checker.check_model(model, full_check=True)
        return bytes(model.SerializeToString())

    def _add_constant(self, value: Any) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name
