"""Cutting a layer for a tensor-parallel group. A slice of it is a narrower layer, whose output is a summand."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from shardwright.api.slices import Slice
from shardwright.model.blueprint import Attention, DeltaNet, Layer
from shardwright.model.storage import Q8_0, WEIGHT_TYPES, ModuleWeights, Weight
from shardwright.model.tensor_parallel.cropping import with_columns, with_rows, with_values

_LARGE_BLOCK = WEIGHT_TYPES["Q4_K"].block_values
_ENOUGH_UNITS = 16
TABLES = ("table", "layer_table")  # cut by vocabulary
Spans = Sequence[range]


@dataclass(frozen=True)
class Seam:
    """One dimension of a layer that can be cut, and the weights that are cut with it."""

    units: int
    slots: tuple[str, ...]

    def weights(self, part: ModuleWeights) -> list[Weight]:
        return [weight for slot in self.slots for weight in part.get(slot, ())]


def _block(columns: int, matrix: Weight) -> int:
    """A slice must hold whole blocks of the stored type, and of any that it may be requantized to."""
    return math.lcm(matrix.pieces[0].kind.block_values, math.gcd(columns, Q8_0.block_values))


def heads_seam(layer: Layer, part: ModuleWeights) -> Seam:
    mixer, (out,) = layer.mixer, part["out"]
    block = _block(out.shape[0], out)
    is_tiled = isinstance(mixer, DeltaNet) and mixer.tiled
    run = mixer.head_dim if is_tiled else out.shape[0] // mixer.key_heads  # one key head's neighbouring columns
    together = block // math.gcd(block, run)
    slots = ("qkv", "qkv.bias", "sinks", "qkv_gate", "rates", "kernel", "step_bias", "decay", "out")
    return Seam(1 if mixer.key_heads % together else mixer.key_heads // together, slots)


def feed_seams(part: ModuleWeights) -> dict[str, Seam]:
    """By the prefix of their weights' names: the MLP or the shared expert, and the routed experts."""
    seams = {}
    for prefix in ("", "experts_"):
        for down in part.get(f"{prefix}down", ()):
            width = down.shape[0]
            block = _block(width, down)
            if width % _LARGE_BLOCK == 0 and width >= _ENOUGH_UNITS * _LARGE_BLOCK:
                block = _LARGE_BLOCK  # so that Int4 is the same type as in a whole layer
            seams[prefix] = Seam(width // block, (f"{prefix}gate_up", f"{prefix}gate_up.bias", f"{prefix}down"))
    return seams


def slice_layer(layer: Layer, part: ModuleWeights, own: Slice) -> tuple[Layer, ModuleWeights]:
    sliced, units = dict(part), heads_seam(layer, part).units
    groups = _times(own.heads.among(units), layer.mixer.key_heads // units)
    if isinstance(layer.mixer, Attention):
        layer = replace(layer, mixer=_attention(layer.mixer, sliced, groups))
    else:
        layer = replace(layer, mixer=_delta_net(layer.mixer, sliced, groups))
    for prefix, seam in feed_seams(part).items():
        width = part[f"{prefix}down"][0].shape[0]
        span, experts = _times(own.feed.among(seam.units), width // seam.units), layer.experts
        alternating = prefix and experts and experts.alternating
        _rows(sliced, f"{prefix}gate_up", [_times(span, 2)] if alternating else [span, _moved(span, width)])
        _columns(sliced, f"{prefix}down", [span])
        if layer.mlp and not prefix:
            layer = replace(layer, mlp=replace(layer.mlp, width=len(span)))
        elif experts:
            narrower = replace(experts, width=len(span)) if prefix else replace(experts, shared=len(span))
            layer = replace(layer, experts=narrower)
    return layer, sliced


def slice_tables(part: ModuleWeights, ids: range) -> ModuleWeights:
    return part | {name: with_rows(part[name], [ids]) for name in TABLES if name in part}


def _attention(a: Attention, part: ModuleWeights, groups: range) -> Attention:
    heads, step = _times(groups, a.heads // a.key_heads), a.head_dim * (2 if a.gated else 1)
    keys = _moved(_times(groups, a.head_dim), a.heads * step)
    # Spans beyond the last row take nothing, which suits layers without keys or values of their own.
    _rows(part, "qkv", [_times(heads, step), keys, _moved(keys, a.key_width)])
    _columns(part, "out", [_times(heads, a.head_dim)])
    if a.sinks:
        part["sinks"] = with_values(part["sinks"], [heads])
    return replace(a, heads=len(heads), key_heads=len(groups))


def _delta_net(net: DeltaNet, part: ModuleWeights, groups: range) -> DeltaNet:
    each, key_width = net.value_heads // net.key_heads, net.key_heads * net.head_dim
    heads = [_moved(groups, turn * net.key_heads) for turn in range(each)] if net.tiled else [_times(groups, each)]
    keys, values = _times(groups, net.head_dim), [_times(span, net.head_dim) for span in heads]
    mixed = [keys, _moved(keys, key_width), *_all_moved(values, 2 * key_width)]
    _rows(part, "qkv_gate", [*mixed, *_all_moved(values, net.mixed_width)])
    _rows(part, "rates", [*heads, *_all_moved(heads, net.value_heads)])
    _rows(part, "kernel", mixed)
    part |= {slot: with_values(part[slot], heads) for slot in ("step_bias", "decay")}
    _columns(part, "out", values)
    return replace(net, key_heads=len(groups), value_heads=len(groups) * each)


def _rows(part: ModuleWeights, slot: str, spans: Spans) -> None:
    """Keep these outputs."""
    part[slot] = with_rows(part[slot], spans)
    if bias := part.get(f"{slot}.bias"):
        part[f"{slot}.bias"] = with_values(bias, spans)


def _columns(part: ModuleWeights, slot: str, spans: Spans) -> None:
    """Keep these inputs. The bias is added once, by the first slice."""
    part[slot] = tuple(with_columns(weight, spans) for weight in part[slot])
    if spans[0].start:
        part[f"{slot}.bias"] = ()


def _times(span: range, factor: int) -> range:
    return range(span.start * factor, span.stop * factor)


def _moved(span: range, by: int) -> range:
    return range(span.start + by, span.stop + by)


def _all_moved(spans: Iterable[range], by: int) -> list[range]:
    return [_moved(span, by) for span in spans]
