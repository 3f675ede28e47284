"""Rewrites an exported graph for runtimes that cannot compute shapes as they run, such as OpenCV 4's."""

import math
from typing import Any

import numpy as np
import torch
from onnxscript import ir, opset18, optimizer

OPSET = 18  # OpenCV 4.8 lacks the Gelu of opset 20.


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """torch's own translation reads the shape of the keys as it runs."""
    op: Any = opset18
    factor = op.Constant(value_float=scale or query.shape[-1] ** -0.5)
    logits = op.MatMul(op.Mul(query, factor), op.Transpose(key, perm=[0, 1, 3, 2]))
    if attn_mask is not None:
        logits = op.Add(logits, attn_mask)
    return op.MatMul(op.Softmax(logits, axis=3), value)


def _gelu(x: Any, approximate: str = "none") -> Any:
    """In the order of torch's own translation, these products crash OpenCV 4.14 and 5.1."""
    op: Any = opset18
    one, half = op.Constant(value_float=1.0), op.Constant(value_float=0.5)
    if approximate == "tanh":
        cubic = op.Add(x, op.Mul(op.Mul(op.Mul(x, x), x), op.Constant(value_float=0.044715)))
        curve = op.Tanh(op.Mul(cubic, op.Constant(value_float=math.sqrt(2 / math.pi))))
    else:
        curve = op.Erf(op.Div(x, op.Constant(value_float=math.sqrt(2))))
    return op.Mul(op.Mul(x, op.Add(curve, one)), half)


TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.gelu.default: _gelu,
}


def make_portable(model: ir.Model) -> None:
    """Afterwards the batch size appears only as -1 in constant shapes."""
    for node in list(model.graph):
        sizes = [size if isinstance(size, int) else -1 for size in node.outputs[0].shape or ()]
        if sizes.count(-1) != 1:
            continue
        if node.op_type in ("Reshape", "Squeeze", "Unsqueeze"):
            _replace(node, _insert(node, "Reshape", node.inputs[0], np.array(sizes)))
        elif node.op_type in ("ReduceMean", "ReduceSum"):
            _reduce_by_product(node, sizes)
        elif node.op_type == "Concat":
            _repeat_tokens_by_adding(node)
    optimizer.remove_unused_nodes(model)


def _insert(before: Any, operation: str, *inputs: Any, **attributes: Any) -> ir.Value:
    """Adds a node, and gives its output. Inputs that are arrays become constants."""
    graph, values = before.graph, []
    for value in inputs:
        if isinstance(value, np.ndarray):
            name = f"constant_{len(graph.initializers)}"
            value = ir.Value(name=name, const_value=ir.tensor(value, name=name))
            graph.register_initializer(value)
        values.append(value)
    graph.insert_before(before, node := ir.node(operation, values, attributes))
    node.outputs[0].name = f"portable_{len(graph)}"
    return node.outputs[0]


def _replace(node: ir.Node, value: ir.Value) -> None:
    value.shape, value.type = node.outputs[0].shape, node.outputs[0].type
    if node.outputs[0].is_graph_output():  # The new value takes over the output's name.
        value.name, node.outputs[0].name = node.outputs[0].name, value.name
    ir.convenience.replace_all_uses_with(node.outputs[0], value, replace_graph_outputs=True)


def _reduce_by_product(node: Any, sizes: list[int]) -> None:
    """OpenCV 4.8 gives wrong values, and no error, for a mean over an inner axis."""
    values, shape = node.inputs[0], node.inputs[0].shape
    axes = [axis % len(shape) for axis in node.inputs[1].const_value.numpy().ravel().tolist()]
    count = math.prod(shape[axis] for axis in axes)
    weights = np.full((count, 1), 1 / count if node.op_type == "ReduceMean" else 1, np.float32)
    last = _insert(node, "Transpose", values, perm=[i for i in range(len(shape)) if i not in axes] + axes)
    reduced = _insert(node, "MatMul", _insert(node, "Reshape", last, np.array([-1, count])), weights)
    _replace(node, _insert(node, "Reshape", reduced, np.array(sizes)))


def _repeat_tokens_by_adding(concat: Any) -> None:
    """A class token is repeated for each image by adding it to zeros made from the patch tokens."""
    *tokens, patches = concat.inputs
    for position, token in enumerate(tokens):
        expand = token.producer()
        if expand and expand.op_type == "Expand" and len(token.shape) == 3:
            first = _insert(concat, "Slice", patches, *np.array([[0], [token.shape[1]], [1]]))
            zeros = _insert(concat, "Mul", first, np.zeros((1, 1, 1), np.float32))
            concat.replace_input_with(position, _insert(concat, "Add", zeros, expand.inputs[0]))
