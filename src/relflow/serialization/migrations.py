"""Upgrading the content of older model files, one format at a time.

To change the format after a release, append a function to `MIGRATIONS`. Before it, extend the last one.
Migrations work on plain data, so that they do not depend on the current classes.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from relflow.batching.feature_layout import WeightKey
from relflow.nn.weight_blocks import Weights
from relflow.schema.address import ROOT, Address

type Content = dict[str, Any]

# Patterns of format 1 weight names, and their format 2 names. The first match applies; other names are unchanged.
FORMAT1_WEIGHT_NAMES = {
    r"place": "position",
    r"rows": "embedding",
    r"groups\.anchors": "embedder.base_logits",
    r"groups\.moves": "embedder.offsets",
    r"groups\.(.+)": r"embedder.\1",
    r"branch\.mixers\.(.+)": r"encoder.feed_forward_blocks.\1",
    r"branch\.attentions\.(\d+)\.project\.weight": r"encoder.attention_blocks.\1.qkv.weight",
    r"branch\.attentions\.(\d+)\.out\.weight": r"encoder.attention_blocks.\1.output.weight",
    r"branch\.reducer\.refine\.(.+)": r"pooling.feed_forward_blocks.\1",
    r"branch\.reducer\.rounds\.(\d+)\.place": r"pooling.layers.\1.position_bias",
    r"branch\.reducer\.rounds\.(.+)": r"pooling.layers.\1",
    r"total\.reducer\.rounds\.(\d+)\.totals": r"pooling.layers.\1.totals",
    r"window\.reducer\.rounds\.(\d+)\.totals": r"pooling.layers.\1.window_totals",
    r"decoder\.mixer\.(.+)": r"decoder.feed_forward.\1",
}
# Keys of a format 1 state that are members of `FieldStats` in format 2.
FORMAT1_STATS_KEYS = {
    "shown": "is_input",
    "nulls": "has_nulls",
    "states": "state_counts",
    "typical": "typical_length",
    "longest": "max_length",
    "typical_loss": "typical_loss",
}

# Blocks that no edit can reshape, and modules whose blocks are always trained and reset together.
FIXED_SHAPE_BLOCKS = re.compile(r"state|position|recency|send|receive|decoder\.state\..+|.+\.output\.weight")
INDIVISIBLE_MODULES = re.compile(
    r"(.+feed_forward|.+_blocks\.\d+|decoder\.state|.+\.windows|embedder)\..+|(pooling\.layers\.\d+)\.(?:score.+|values)"
)


def iter_node_dumps(dump: Content, address: Address = ROOT) -> Iterator[tuple[Address, Content]]:
    """Yield each node of a schema dump with its address. A migration may change the options in place."""
    yield address, dump
    for child in dump["fields"] if dump["type"] == "branch" else ():
        yield from iter_node_dumps(child, address.get_child(child["name"]))


def rename_weight(name: str, patterns: Mapping[str, str]) -> str:
    return next((match.expand(new) for old, new in patterns.items() if (match := re.fullmatch(old, name))), name)


def upgrade_format1_state(node: Content, state: Content) -> Content:
    """Convert a built-in type's dict to the members of its dataclass, with flags that keep format 1 behavior."""
    labels = rename_keys(state, labels="labels", seen="label_counts", counts="presented_counts")
    vocabulary = labels | {"normalizes_unicode": False}
    vector = rename_keys(state, centre="center", spread="spread")
    timestamps: Content = {}
    if "zone" in state:
        timestamps = {"kind": "date" if state["dates"] else "timestamp", "zone": state["zone"], "is_utc": True}
    match node["type"]:
        case "boolean":
            return labels
        case "category" | "enum":
            return vocabulary
        case "set":
            return vocabulary | {"set_count": state.get("sets", 0), "copies_labels": False, "output_limit": None}
        case "cluster":
            assigned = state.get("assigned", {}).items()
            weights = {"base_logits" if name == "anchors" else name: block for name, block in assigned}
            return vocabulary | {"initial_weights": weights, "reads_own_item": True}
        case "hash":
            return {"normalizes_unicode": False}
        case "number" if "scale" in state:
            scale = upgrade_format1_scale(state["scale"])
            target = {name: scale[name] for name in ("center", "spread", "mean", "std")}
            moments = dict(zip(("count", "mean", "variance"), state["moments"], strict=True))
            return {"scale": scale, "target": target, **moments}
        case "quantile" if "knots" in state:
            return {"knots": state["knots"], **dict(zip(("count", "minimum", "maximum"), state["extent"], strict=True))}
        case "vector":
            return vector
        case "text":
            return vector | {"fingerprint": state.get("encoder"), "settings": {"pooling": node["encoder_pooling"]}}
        case "dateparts":
            return timestamps
        case "time":
            scales = {name: upgrade_format1_scale(state[name]) for name in ("age", "gap") if name in state}
            return timestamps | {"origin": state.get("origin"), "scales": scales}
    return state


def upgrade_format1_scale(scale: Content) -> Content:
    names = ("mean", "std", "asinh_min", "asinh_max", "asinh_mean", "asinh_std")
    values = (*scale["plain"], *scale["range"], *scale["bent"])
    return rename_keys(scale, centre="center", spread="spread", ramps="bins") | dict(zip(names, values, strict=True))


def rename_keys(content: Content, **new_names: str) -> Content:
    """Return the members of `content` that `new_names` lists, under their new names."""
    return {new_name: content[name] for name, new_name in new_names.items() if name in content}


def upgrade_format1(content: Content) -> None:
    (content["schema"]["preset"] or {}).pop("revision", None)
    content["weights"] = {
        (rename_weight(name, FORMAT1_WEIGHT_NAMES), *addresses): block
        for (name, *addresses), block in content["weights"].items()
    }
    states, content["field_stats"] = content.pop("states"), {}
    for address, node in iter_node_dumps(content["schema"]["fields"]):
        state = states[address]
        if node["type"] == "time" and state.get("future"):
            node["future"] = True
        stats = {new: state.pop(old) for old, new in FORMAT1_STATS_KEYS.items() if old in state}
        content["field_stats"][address] = stats | {"state": upgrade_format1_state(node, state)}
    content["untrained_blocks"] = None  # Format 1 does not record them: see `could_result_from_edit`.


# The function at index i upgrades content of format i + 1 in place.
MIGRATIONS: list[Callable[[Content], None]] = [upgrade_format1]
CURRENT_FORMAT = len(MIGRATIONS) + 1


def upgrade_content(content: Content, format_version: int) -> None:
    for migrate in MIGRATIONS[format_version - 1 :]:
        migrate(content)


def could_result_from_edit(key: WeightKey, weights: Weights) -> bool:
    """Return whether an edit before saving could explain why a format 1 block is missing or misshapen."""
    name, addresses = key[0], key[1:]
    if key in weights:
        return not FIXED_SHAPE_BLOCKS.fullmatch(name)
    if name in ("content", "state"):  # A leaf has these blocks only after a fit has trained them.
        return False
    module = get_indivisible_module(name)
    return module is None or not any(
        other[1:] == addresses and get_indivisible_module(other[0]) == module for other in weights
    )


def get_indivisible_module(weight_name: str) -> str | None:
    match = INDIVISIBLE_MODULES.fullmatch(weight_name)
    return (match[1] or match[2]) if match else None
