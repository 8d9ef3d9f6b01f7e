import pytest

from torch_layered_mm.nn.fusing import fused_together


@pytest.mark.parametrize("stem", ["", "model.layers.3.block."])
@pytest.mark.parametrize(
    "shards",
    ["q_proj k_proj v_proj", "q_proj k_proj", "query key value", "gate_proj up_proj", "w1 w3",
     "q_a_proj kv_a_proj_with_mqa", "in_proj_qkv in_proj_z", "in_proj_b in_proj_a",
     "q_proj k_proj v_proj b_proj f_a_proj"],
)  # fmt: skip
def test_shards_come_in_their_order(stem, shards):
    group = [stem + shard for shard in shards.split()]
    assert fused_together(iter([f"{stem}o_proj", *reversed(group), f"{stem}w2"])) == [group]


def test_a_gate_is_joined_only_in_the_attention_that_does_so():
    usual = ["q_proj", "k_proj", "v_proj"]
    assert fused_together([*usual, "g_proj"]) == [usual]
    assert fused_together([*usual, "g_proj", "a_proj", "b_proj"]) == [[*usual, "g_proj"]]


def test_only_siblings_are_joined():
    assert fused_together(["a.gate_proj", "b.up_proj", "a.q_proj", "a.kv_a_proj_with_mqa", "lm_head"]) == []
    groups = [[f"mlp.{inner}{name}_proj" for name in ("gate", "up")] for inner in ("", "shared_expert.")]
    assert fused_together(name for group in groups for name in group) == groups
