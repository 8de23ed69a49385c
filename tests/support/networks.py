"""Small synthetic networks, and a plain NumPy implementation of DINOv2."""

import cv2
import numpy as np
import onnx
from safetensors.numpy import save_file
from scipy.special import erf, softmax

PATCH_PIXELS = 14
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
IMAGENET_STD = np.array([0.229, 0.224, 0.225])


def make_dinov2_tensors(seed=0, n_dims=128, n_blocks=2):
    """Return random weights with the names and shapes of a DINOv2 checkpoint."""
    rng = np.random.default_rng(seed)
    tensors = {
        "embeddings.cls_token": rng.normal(size=(1, 1, n_dims)),
        "embeddings.position_embeddings": rng.normal(size=(1, 1 + 7 * 7, n_dims)) / 4,
    }

    def add_layer(name, *shape):
        is_layer_norm = len(shape) == 1
        tensors[f"{name}.weight"] = is_layer_norm + rng.normal(size=shape) / np.sqrt(np.prod(shape[1:] or 16))
        tensors[f"{name}.bias"] = rng.normal(size=shape[0]) / 4

    add_layer("embeddings.patch_embeddings.projection", n_dims, 3, PATCH_PIXELS, PATCH_PIXELS)
    add_layer("layernorm", n_dims)
    for prefix in (f"encoder.layer.{index}" for index in range(n_blocks)):
        for name in ("attention.query", "attention.key", "attention.value", "output.dense"):
            add_layer(f"{prefix}.attention.{name}", n_dims, n_dims)
        add_layer(f"{prefix}.mlp.fc1", 4 * n_dims, n_dims)
        add_layer(f"{prefix}.mlp.fc2", n_dims, 4 * n_dims)
        for number in (1, 2):
            add_layer(f"{prefix}.norm{number}", n_dims)
            tensors[f"{prefix}.layer_scale{number}.lambda1"] = rng.uniform(0.2, 1, n_dims)
    return {name: tensor.astype(np.float32) for name, tensor in tensors.items()}


def write_dinov2_weights(directory, seed=0):
    directory.mkdir(parents=True, exist_ok=True)
    save_file(make_dinov2_tensors(seed), directory / "model.safetensors")
    return directory


def compute_reference_tokens(tensors, pixels):
    """Return the unit-length patch tokens of an RGB image whose sides are multiples of the patch size."""

    def project(values, name):
        weight = tensors[f"{name}.weight"]
        return values @ weight.reshape(len(weight), -1).T + tensors[f"{name}.bias"]

    def normalize(values, name):
        centered = values - values.mean(axis=1, keepdims=True)
        standardized = centered / np.sqrt(values.var(axis=1, keepdims=True) + 1e-6)
        return standardized * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    n_rows, n_columns = np.array(pixels.shape[:2]) // PATCH_PIXELS
    image = (pixels / 255 - IMAGENET_MEAN) / IMAGENET_STD
    patches = image.reshape(n_rows, PATCH_PIXELS, n_columns, PATCH_PIXELS, 3).transpose(0, 2, 4, 1, 3)
    class_position, *patch_positions = tensors["embeddings.position_embeddings"][0]
    side = round(len(patch_positions) ** 0.5)
    planes = np.transpose(patch_positions).reshape(-1, side, side).astype(float)
    positions = [cv2.resize(plane, (n_columns, n_rows), interpolation=cv2.INTER_CUBIC).ravel() for plane in planes]
    tokens = project(patches.reshape(n_rows * n_columns, -1), "embeddings.patch_embeddings.projection")
    tokens = np.vstack([tensors["embeddings.cls_token"][0] + class_position, tokens + np.transpose(positions)])

    for prefix in (f"encoder.layer.{index}" for index in range(sum("norm1.bias" in name for name in tensors))):
        hidden = normalize(tokens, f"{prefix}.norm1")
        query, key, value = (
            project(hidden, f"{prefix}.attention.attention.{name}").reshape(len(tokens), -1, 64).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        hidden = (softmax(query @ key.mT / 8, axis=2) @ value).swapaxes(0, 1).reshape(tokens.shape)
        tokens = tokens + tensors[f"{prefix}.layer_scale1.lambda1"] * project(
            hidden, f"{prefix}.attention.output.dense"
        )
        hidden = project(normalize(tokens, f"{prefix}.norm2"), f"{prefix}.mlp.fc1")
        hidden = hidden * (1 + erf(hidden / np.sqrt(2))) / 2
        tokens = tokens + tensors[f"{prefix}.layer_scale2.lambda1"] * project(hidden, f"{prefix}.mlp.fc2")
    tokens = normalize(tokens, "layernorm")[1:]
    return tokens / np.linalg.norm(tokens, axis=1, keepdims=True)


def write_onnx_model(path, signature, body):
    """Write a model in ONNX's text syntax, and return `path`."""
    header = '<ir_version: 10, opset_import: ["" : 20]>'
    onnx.save(onnx.parser.parse_model(f"{header} network {signature} {{ {body} }}"), path)
    return path


def write_pooling_model(path, size=16):
    """Write a network that averages the colors in squares of `size` pixels."""
    body = f"cells = AveragePool<kernel_shape = [{size}, {size}], strides = [{size}, {size}]>(image)"
    return write_onnx_model(path, "(float[1, 3, H, W] image) => (float[1, 3, R, C] cells)", body)
