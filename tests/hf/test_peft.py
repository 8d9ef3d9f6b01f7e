import torch
from peft import LoraConfig, get_peft_model

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS, llama
from tests.quant.reference import assert_close, values_of


def lora_gradients(model):
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def test_lora_gets_the_gradients_of_the_dequantized_model():
    packed, dense = llama(), llama()
    for name in lmm.quantize_model(packed, "int4-g20").layers:
        dense.get_submodule(name).weight.data = values_of(packed.get_submodule(name).weight).float()
    got, want = lora_gradients(packed), lora_gradients(dense)
    assert got.keys() == want.keys() and len(got) == 28
    for name in want:
        assert_close(got[name], want[name], 1e-4)
