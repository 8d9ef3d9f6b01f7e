"""A packed model beside a plain one with the same values. The same library code runs on both."""

import peft
import tokenizers
import torch
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS
from tests.quant.reference import values_of


def packed_names(model):
    return {name for name, x in model.named_parameters() if isinstance(x, lmm.QuantizedTensor)}


def twins(build, scheme="uint4-g16", **options):
    packed, dense = build(), build()
    lmm.quantize_model(packed, scheme, **options)
    for name in packed_names(packed):
        dense.get_parameter(name).requires_grad_(False).data = values_of(packed.get_parameter(name)).float()
    return packed, dense


def with_lora(model, targets=("k_proj", "down_proj"), **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=list(targets), **options))


def trained(model, steps=2, rate=0.02):
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=rate)
    for _ in range(steps):
        model.eval()(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def assert_same_change(got, want, before):
    """To a hundredth of the way from `before` to `want`, which must be a real one."""
    change = (want - before).norm()
    assert change > 1e-3 * before.norm()
    assert (got - want).norm() < 0.01 * change


def letters():
    """A tokenizer for the tiny models' 16 tokens."""
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: at for at, x in enumerate("_^$abcdefghijklm")}, "_"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="_", bos_token="^", eos_token="$", model_max_length=16
    )
