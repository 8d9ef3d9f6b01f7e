"""Tiny models, and checkpoints built around the producers' samples."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

SAMPLES = Path(__file__).with_name("samples")
LAYER = "model.layers.0.self_attn.v_proj"
TOKENS = torch.tensor([[3, 1, 4, 1, 5, 9]])


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    return LlamaForCausalLM(LlamaConfig(**{**sizes, "vocab_size": 16, "initializer_range": 0.2, **options})).eval()


def gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "n_positions": 16, "vocab_size": 16}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=0.2)).eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS).logits


def read_sample(name):
    """A layer's tensors, its producer's dequantized weight, and the quantization config."""
    tensors = load_file(SAMPLES / f"{name}.safetensors")
    with safe_open(SAMPLES / f"{name}.safetensors", "pt") as file:
        return tensors, tensors.pop("expected"), json.loads(file.metadata()["config"])


class Checkpoint:
    """A Llama with one sample as a layer. Change `tensors` or `config`, then `write`."""

    def __init__(self, sample):
        parts, self.weight, quantization = read_sample(sample)
        n, k = self.weight.shape
        self.dense = llama(hidden_size=k, num_attention_heads=1, head_dim=n, num_hidden_layers=1)
        self.dense.get_submodule(LAYER).weight.data = self.weight.float()
        self.tensors = dict(self.dense.state_dict())
        del self.tensors[f"{LAYER}.weight"]
        self.tensors.update({f"{LAYER}.{suffix}": tensor for suffix, tensor in parts.items()})
        self.config = {**self.dense.config.to_dict(), "dtype": "float32", "quantization_config": quantization}
        self.quantization = quantization

    def write(self, folder, shards=1):
        (folder / "config.json").write_text(json.dumps(self.config, indent=1))
        files = [f"model-{index}.safetensors" for index in range(shards)] if shards > 1 else ["model.safetensors"]
        places = {name: files[index % shards] for index, name in enumerate(self.tensors)}  # a layer spans shards
        for file in files:
            save_file({name: self.tensors[name].contiguous() for name in places if places[name] == file}, folder / file)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}, indent=1))
        return folder
