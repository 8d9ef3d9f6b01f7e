"""Which of a model's linear layers vLLM and SGLang join into one. Such layers need one scheme and one global scale."""

from collections.abc import Iterable

_QKV = "q_proj", "k_proj", "v_proj"

# The shards in their order, and the names that the engines give the whole.
_Row = tuple[tuple[str, ...], tuple[str, ...]]

# Any two of a row's shards are joined: some layers borrow their keys, and some have no values of their own.
_USUAL: tuple[_Row, ...] = (
    (_QKV, ("qkv_proj", "qkv", "kv_proj")),
    (("query", "key", "value"), ("qkv_proj",)),
    (("q", "k", "v"), ("qkv",)),
    (("wq", "wk", "wv"), ("qkv_proj", "merged_qkv")),
    (("query_net", "key_net", "value_net"), ("qkv_proj",)),
    (("key_proj", "value_proj"), ("kv_proj",)),
    (("gate_proj", "up_proj"), ("gate_up_proj",)),
    (("w1", "w3"), ("gate_up_proj", "w13")),
    (("fc1", "fc3"), ("fc13",)),
    (("c_fc_0", "c_fc_1"), ("gate_up_proj",)),
    (("gate_proj", "dense_h_to_4h"), ("merged_proj",)),
    (("q_a_proj", "kv_a_proj_with_mqa"), ("fused_qkv_a_proj", "fused_qkv_a_proj_with_mqa")),
    (("wq_a", "wkv"), ("fused_wqa_wkv",)),
    (("in_proj_qkv", "in_proj_z"), ("in_proj_qkvz",)),
    (("in_proj_b", "in_proj_a"), ("in_proj_ba",)),
    (("index_q_proj", "index_k_proj"), ("index_qkv_proj",)),
    (("wq_du", "wk_dv", "wv_dv", "wr_du"), ("qkvr",)),
)

# Attentions that join more than the usual three, each by a layer that only that kind has.
_WIDER: dict[str, _Row] = {
    "f_a_proj": ((*_QKV, "b_proj", "f_a_proj"), ("in_proj_qkvgfab", "in_proj_qkvbfg_a", "qkv_proj")),
    "f_proj": ((*_QKV, "b_proj"), ("qkvb_proj", "qkv_proj")),
    "a_proj": ((*_QKV, "g_proj"), ("in_proj_qkvz", "qkv_proj")),
    "output_gate_proj": ((*_QKV, "output_gate_proj"), ("qkv_gate_proj",)),
}


def fused_together(names: Iterable[str]) -> list[list[str]]:
    """The groups of two or more among the layers, each in the order of its shards."""
    return [shards for shards, _ in fused_layers(names)]


def fused_layers(names: Iterable[str]) -> list[tuple[list[str], list[str]]]:
    """Those groups, each with the names that an engine may give the joined layer."""
    children: dict[str, set[str]] = {}
    for name in names:
        last = name.rpartition(".")[2]
        children.setdefault(name.removesuffix(last), set()).add(last)
    groups = []
    for stem, free in children.items():
        for shards, wholes in (*(row for mark, row in _WIDER.items() if mark in free), *_USUAL):
            if len(found := [shard for shard in shards if shard in free]) > 1:
                free.difference_update(found)
                groups.append(([stem + shard for shard in found], [stem + whole for whole in wholes]))
    return groups
