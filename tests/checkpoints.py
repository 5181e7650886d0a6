"""Makes checkpoints, sound and broken. The weights are holes in sparse files."""

import json
import math

ITEM_SIZES = {"U8": 1, "I8": 1, "F8_E4M3": 1, "BF16": 2, "F16": 2, "U32": 4, "I32": 4, "F32": 4}


def write_safetensors(path, tensors, metadata=None):
    """`tensors` maps each name to a type and a shape."""
    header, end = {"__metadata__": metadata or {"format": "pt"}}, 0
    for name, (dtype, shape) in tensors.items():
        start, end = end, end + ITEM_SIZES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    data = json.dumps(header).encode()
    data += b" " * (-len(data) % 8)
    with path.open("wb") as file:
        file.write(len(data).to_bytes(8, "little") + data)
        file.truncate(8 + len(data) + end)


def tensors_of(path):
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    return {name: (entry["dtype"], entry["shape"]) for name, entry in header.items()}


def packed_like_mlx(tensors, bits):
    return {
        name: ("U32", [shape[0], shape[1] * bits // 32]) if "down_proj" in name else (dtype, shape)
        for name, (dtype, shape) in tensors.items()
    }
