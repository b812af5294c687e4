"""The workspaces of the fused attention kernels: flash, efficient and cuDNN's."""

import math

from lcm.analytic.allocator import round_up
from lcm.analytic.workspace.copies import packed_bytes
from lcm.devices import DeviceSpec
from lcm.graph import Op


def attention_bytes(op: Op, device: DeviceSpec) -> int:
    output = op.outputs[0]
    if op.name == "aten._scaled_dot_product_flash_attention" and not op.arg("dropout_p"):
        # Each part of the keys leaves its own output in fp32, beside one sum a row.
        parts, size = _flash_parts(op, device), output.shape[-1]
        return 4 * parts * math.prod(output.shape[:-1]) * (round_up(size, 32) + 1) if parts > 1 else 0
    # The efficient kernel sums an output that is too wide for its registers in fp32.
    wide = "efficient" in op.name and output.item_bytes == 2 and output.shape[-1] > 128
    return 4 * output.numel if wide else 0


def attention_backward_bytes(op: Op) -> int:
    """The queries' gradient is summed in fp32, beside one sum a row. Only cuDNN does not pad it to tiles."""
    query, key, value = op.inputs[1:4]
    if not (query.numel and key.numel):
        return 0
    length_dim = -2 if "scaled_dot_product" in op.name else -3
    length, size = query.shape[length_dim], query.shape[-1]
    heads = query.numel // (length * size)
    if "cudnn" in op.name:
        values = length * (size + 1)
    elif "efficient" in op.name:
        tile = 128 if query.item_bytes == 2 and size > 64 else 64
        values = round_up(length, tile) * round_up(size, 64) + length
        if query.item_bytes == 2 and size > 128:  # So are a tile's keys and values.
            values += 2 * 64 * round_up(size, 128)
    else:
        values = round_up(length, 128) * (round_up(size, 32) + 1)
    # Grouped keys and values get one gradient a query head.
    repeats = heads * key.shape[length_dim] * size // key.numel
    return 4 * heads * values + (repeats * (packed_bytes(key) + packed_bytes(value)) if repeats > 1 else 0)


def _flash_parts(op: Op, device: DeviceSpec) -> int:
    """Too few queries to fill the GPU make it split the keys: `num_splits_heuristic` in flash_api.cpp."""
    query, key = op.inputs[:2]
    batch, heads, length, size = query.shape
    if length == 1:  # The heads that share their keys are taken as the queries of one head.
        heads, length = key.shape[1], heads // max(key.shape[1], 1)
    blocks, room = batch * heads * math.ceil(length / 64), 2 * device.processors
    tiles = math.ceil(key.shape[2] / (256 if size <= 64 else 128 if size <= 128 else 64))
    if not (tiles and 0 < blocks < 0.8 * room):
        return 1
    filled = {
        parts: blocks * parts / round_up(blocks * parts, room)
        for parts in range(1, min(tiles, room, 128) + 1)
        if parts == 1 or math.ceil(tiles / parts) < math.ceil(tiles / (parts - 1))
    }
    enough = 0.85 * max(filled.values())
    return next(parts for parts, share in filled.items() if share >= enough)
