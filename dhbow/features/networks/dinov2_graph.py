"""Builds the ONNX graph of DINOv2's vision transformer from a checkpoint in the format of Hugging Face Transformers.

The graph maps (n_rows, n_columns, 14 * 14 * 3) RGB patches, and their position embeddings, to tokens.
"""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from dhbow.features.networks.runtime import import_library

type Precision = Literal["int8", "float32"]
type _Value = str | np.ndarray  # the name of a node's output, or a constant

PATCH_PIXELS = 14
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])

_HEAD_DIMS = 64
_LAYER_NORM_EPSILON = 1e-6
_RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's fused operators
_OPSET_VERSIONS = {"": 20, _RUNTIME_DOMAIN: 1}
_IR_VERSION = 10
_CUBIC_COEFFICIENT = -0.75  # PyTorch's bicubic interpolation
# Without VNNI, x86 adds two products in 16 bits, which full int8 weights could overflow.
_MAX_QUANTIZED_WEIGHT = 63
# The first block's activations have outliers. Quantizing them would cause a third of the total error.
_N_FLOAT_BLOCKS = 1


class _GraphBuilder:
    """Collects nodes. Each method returns the name of its result, and takes a prefix of the checkpoint's keys."""

    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.onnx = import_library("onnx")
        self.nodes: list[object] = []
        self.constants: list[object] = []
        self._tensors = tensors

    def _add_constant(self, value: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(self.onnx.numpy_helper.from_array(value, name))
        return name

    def add_node(self, operator: str, *inputs: _Value, **attributes: object) -> str:
        input_names = [value if isinstance(value, str) else self._add_constant(value) for value in inputs]
        name = f"node_{len(self.nodes)}"
        self.nodes.append(self.onnx.helper.make_node(operator, input_names, [name], **attributes))
        return name

    def _get_affine(self, prefix: str) -> tuple[np.ndarray, np.ndarray]:
        return self._tensors[f"{prefix}.weight"], self._tensors[f"{prefix}.bias"]

    def add_layer_norm(self, tokens: str, prefix: str) -> str:
        return self.add_node("LayerNormalization", tokens, *self._get_affine(prefix), epsilon=_LAYER_NORM_EPSILON)

    def _add_linear(self, tokens: str, weight: np.ndarray, bias: np.ndarray, is_quantized: bool) -> str:
        if not is_quantized:
            return self.add_node("Add", self.add_node("MatMul", tokens, weight.T), bias)
        scales = np.maximum(np.abs(weight).max(axis=1) / _MAX_QUANTIZED_WEIGHT, np.finfo(np.float32).tiny)
        codes = np.rint(weight / scales[:, None]).astype(np.int8)
        zero_points = np.zeros(len(scales), np.int8)
        return self.add_node(
            "DynamicQuantizeMatMul", tokens, codes.T, scales, zero_points, bias, domain=_RUNTIME_DOMAIN
        )

    def _add_residual(self, tokens: str, hidden: str, prefix: str, scale_prefix: str, is_quantized: bool) -> str:
        """Project `hidden`, with the layer scale folded into the weights, and add it to `tokens`."""
        weight, bias = self._get_affine(prefix)
        scale = self._tensors[f"{scale_prefix}.lambda1"]
        return self.add_node(
            "Add", tokens, self._add_linear(hidden, weight * scale[:, None], bias * scale, is_quantized)
        )

    def add_block(self, tokens: str, prefix: str, is_quantized: bool) -> str:
        normalized = self.add_layer_norm(tokens, f"{prefix}.norm1")
        projections = [
            self._add_linear(normalized, *self._get_affine(f"{prefix}.attention.attention.{name}"), is_quantized)
            for name in ("query", "key", "value")
        ]
        n_heads = len(self._tensors[f"{prefix}.norm1.bias"]) // _HEAD_DIMS
        attended = self.add_node("MultiHeadAttention", *projections, num_heads=n_heads, domain=_RUNTIME_DOMAIN)
        tokens = self._add_residual(
            tokens, attended, f"{prefix}.attention.output.dense", f"{prefix}.layer_scale1", is_quantized
        )

        normalized = self.add_layer_norm(tokens, f"{prefix}.norm2")
        hidden = self.add_node(
            "Gelu", self._add_linear(normalized, *self._get_affine(f"{prefix}.mlp.fc1"), is_quantized)
        )
        return self._add_residual(tokens, hidden, f"{prefix}.mlp.fc2", f"{prefix}.layer_scale2", is_quantized)

    def add_embeddings(self, patches: str) -> str:
        """Return the (1, 1 + n_patches, n_dims) class token and patch tokens, with their position embeddings."""
        weight, bias = self._get_affine("embeddings.patch_embeddings.projection")
        n_dims = len(bias)
        # The normalization of the pixels is folded into the projection.
        weight = weight.transpose(0, 2, 3, 1) / (255 * IMAGENET_STD)
        bias = bias - (weight * 255 * IMAGENET_MEAN).sum(axis=(1, 2, 3))
        pixels = self.add_node("Cast", patches, to=self.onnx.TensorProto.FLOAT)
        tokens = self._add_linear(pixels, weight.reshape(n_dims, -1).astype(np.float32), bias.astype(np.float32), False)
        tokens = self.add_node("Reshape", self.add_node("Add", tokens, "positions"), np.array([1, -1, n_dims]))
        class_token = self._tensors["embeddings.cls_token"] + self._tensors["embeddings.position_embeddings"][:, :1]
        return self.add_node("Concat", class_token, tokens, axis=1)


def _make_interpolation_matrix(output_size: int, input_size: int) -> np.ndarray:
    """Return the (output_size, input_size) weights of bicubic resampling, without antialiasing."""
    centers = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    neighbors = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(neighbors - centers[:, None])
    a = _CUBIC_COEFFICIENT
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.zeros((output_size, input_size))
    np.add.at(matrix, (np.arange(output_size)[:, None], neighbors.clip(0, input_size - 1)), weights)
    return matrix


def get_position_grid(tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return the checkpoint's (side, side, n_dims) position embeddings of patches."""
    embeddings = tensors["embeddings.position_embeddings"][0, 1:]
    side = round(len(embeddings) ** 0.5)
    return embeddings.reshape(side, side, -1)


def resize_position_grid(grid: np.ndarray, n_rows: int, n_columns: int) -> np.ndarray:
    """Return the (n_rows, n_columns, n_dims) input "positions" of the graph."""
    row_weights = _make_interpolation_matrix(n_rows, grid.shape[0])
    column_weights = _make_interpolation_matrix(n_columns, grid.shape[1])
    return (column_weights @ np.tensordot(row_weights, grid, 1)).astype(np.float32)


def build_model(tensors: Mapping[str, np.ndarray], precision: Precision) -> bytes:
    """Return the serialized model. Its output is the (1, 1 + n_patches, n_dims) unit-length tokens of the last layer.

    Raise KeyError if the float32 `tensors` lack one that is needed.
    """
    builder = _GraphBuilder(tensors)
    tokens = builder.add_embeddings("patches")
    for block_index in range(sum(name.endswith(".norm1.weight") for name in tensors)):
        is_quantized = precision == "int8" and block_index >= _N_FLOAT_BLOCKS
        tokens = builder.add_block(tokens, f"encoder.layer.{block_index}", is_quantized)
    tokens = builder.add_node("LpNormalization", builder.add_layer_norm(tokens, "layernorm"))

    helper = builder.onnx.helper
    types = builder.onnx.TensorProto
    n_dims = len(tensors["layernorm.bias"])
    inputs = [
        helper.make_tensor_value_info("patches", types.UINT8, ["n_rows", "n_columns", PATCH_PIXELS**2 * 3]),
        helper.make_tensor_value_info("positions", types.FLOAT, ["n_rows", "n_columns", n_dims]),
    ]
    outputs = [helper.make_tensor_value_info(tokens, types.FLOAT, None)]
    graph = helper.make_graph(builder.nodes, "dinov2", inputs, outputs, builder.constants)
    opsets = [helper.make_opsetid(domain, version) for domain, version in _OPSET_VERSIONS.items()]
    return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION).SerializeToString()
