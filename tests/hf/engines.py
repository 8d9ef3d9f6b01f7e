"""An export as vLLM 0.36 and SGLang 1.0 look its layers up."""

import json
import re

import torch
from safetensors.torch import load_file

SHARDS = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj_with_mqa": ["q_a_proj", "kv_a_proj_with_mqa"],
}


def with_one_largest_value(model):
    """NVFP4's global scale follows from it, so that all linear layers get the same one."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data.clamp_(-0.25, 0.25)[0, 0] = 0.25
    return model


class Export:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())["quantization_config"]
        self.tensors = load_file(folder / "model.safetensors")
        self.groups = {target: group for group in self.config["config_groups"].values() for target in group["targets"]}

    def built(self, name, linear=True):
        """The bits of a layer in both engines, or None if they build it dense."""
        stem, _, last = name.rpartition(".")
        shards = [f"{stem}.{shard}" for shard in SHARDS.get(last, [last])]
        ignored = {_first(self.config["ignore"], shard) is not None for shard in shards}
        if _first(self.config["ignore"], name) or ignored == {True}:
            return None
        assert ignored == {False}
        by_name, by_shard = (_first(self.groups, each) for each in (name, shards[0]))
        by_class = "Linear" if linear else None
        vllm, sglang = (self.groups.get(x) for x in (by_name or by_shard or by_class, by_name or by_class or by_shard))
        assert vllm == sglang
        return vllm and vllm["weights"]["num_bits"]

    def stored(self, name):
        """The bits of a layer of integers in the file, or None if it is dense."""
        if f"{name}.weight" in self.tensors:
            assert f"{name}.weight_scale" not in self.tensors
            return None
        return 32 * self.tensors[f"{name}.weight_packed"].shape[1] // int(self.tensors[f"{name}.weight_shape"][1])


def _first(patterns, name):
    return next((x for x in patterns if (re.match(x[3:], name) if x.startswith("re:") else x == name)), None)
