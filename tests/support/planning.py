"""Asking the planner about models and fleets that are only numbers."""

from shardwright.api.manifest import parse_spec
from shardwright.api.plan import ModelRef
from shardwright.api.spec import Precision
from shardwright.model.profile import Divisible, LayerProfile, ModelProfile
from shardwright_operator.planner.inventory.claims import read_claims
from shardwright_operator.planner.inventory.nodes import read_fleet
from shardwright_operator.planner.request import PlanRequest

MODEL = ModelRef(source="hf://owner/model", commit="c0ffee")


def sizes(full):
    return {Precision.FULL: int(full), Precision.INT8: int(full) // 2, Precision.INT4: int(full) // 4}


def profile(layers, embedding=0, head=0, cache_per_token=0, context=4096, key_heads=1):
    """With several `key_heads`, it can be cut for a group. A quarter of each layer goes with them."""

    def layer(size):
        heads, feed = (
            Divisible(units=key_heads, weights=sizes(size // 4)),
            Divisible(units=64, weights=sizes(size * 3 // 4)),
        )
        return LayerProfile(weights=sizes(size), cache_bytes_per_token=cache_per_token, heads=heads, feed=[feed])

    return ModelProfile(
        layers=list(map(layer, layers)),
        embedding=sizes(embedding),
        head=sizes(head),
        tied=sizes(0),
        staging=sizes(0),
        working_bytes_per_token=0,
        vocab_size=1024 * (key_heads > 1),
        max_seq_len=context,
    )


def make_spec(model=None, minimum="Full", **fields):
    """Placement's fields may be given directly. Unless told otherwise: no headroom and no requantizing."""
    placed = ("strategy", "shardCount", "headroomPercent", "nodeSelector", "tolerations")
    placement = {"headroomPercent": 0} | {key: fields.pop(key) for key in placed if key in fields}
    base = {"model": {"source": MODEL.source, **(model or {})}, "quantization": {"minimum": minimum}}
    return parse_spec(base | {"placement": placement} | fields)


def inventory(nodes, spec=None, pods=(), clusters=()):
    return read_fleet(nodes, read_claims(pods, clusters, ("default", "test")), spec or make_spec())


def request(model_profile, nodes, spec=None, overhead=0, **more):
    spec = spec or make_spec()
    return PlanRequest(spec, MODEL, model_profile, inventory(nodes, spec), overhead=overhead, **more)


def layout(plan):
    return [(shard.node, shard.layer_start, shard.layer_end) for shard in plan.shards]
