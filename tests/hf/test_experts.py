"""Mixtures of experts: converted, saved, trained, shared among processes, and read from other producers' files."""

import copy
import json
import re

import pytest
import torch
import torch.distributed as dist
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import torch_layered_mm as lmm
from tests.checkpoints.helpers import SAMPLES, TOKENS, logits, read_sample
from tests.hf import architectures
from tests.op.ranks import run_on_ranks
from tests.quant.reference import assert_close
from torch_layered_mm.hf import LayeredConfig
from torch_layered_mm.tuning import tuner
from torch_layered_mm.tuning.warming import cases_of

EXPERTS = "model.layers.0.mlp.experts"


def build(kind="mixtral", **fields):
    """With weights large enough that the experts bear on the logits."""
    config = architectures.build(kind)[0].config
    config.update({"initializer_range": 0.2, **fields})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, bias in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(bias)
    return model


def stacks(model):
    return {name: x for name, x in model.named_parameters() if re.search(r"experts\.(gate_up|down)_proj$", name)}


def is_packed(model):
    return {type(x) for x in stacks(model).values()} == {lmm.QuantizedTensor}


@pytest.mark.parametrize("scheme", [None, "uint4-g16"])
@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_oss", "deepseek_v3"])
@pytest.mark.usefixtures("ieee_layers")
def test_logits_are_those_of_eager_on_the_same_values(kind, scheme, tmp_path):
    model = build(kind)
    dense, report = copy.deepcopy(model), lmm.quantize_model(model, scheme)
    assert model.config._experts_implementation == "layered"
    assert_close(logits(model), logits(architectures.with_values_of(dense, model)), 1e-4)
    if scheme is None:
        return
    assert stacks(model).keys() <= report.layers.keys() and is_packed(model)
    assert not [name for name in report.layers if name.endswith(("gate", "router"))]
    model.save_pretrained(tmp_path)
    for reloaded in (lmm.load_pretrained(tmp_path), type(model).from_pretrained(tmp_path)):
        assert is_packed(reloaded) and reloaded.config._experts_implementation == "layered"
        assert_close(logits(reloaded), logits(model))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_float32_rows_are_multiplied_as_int16(kind):
    def run(model, dtype=torch.float32):
        return model.get_submodule(EXPERTS)(x.to(dtype), torch.tensor([[0, 1], [2, 0]]), torch.ones(2, 2, dtype=dtype))

    dense = build(kind)
    x, models = torch.randn(2, dense.config.hidden_size), [copy.deepcopy(dense) for _ in range(3)]
    for model, strategy in zip(models, (None, "auto:precision=int16", "auto:precision=ieee"), strict=True):
        lmm.quantize_model(model, "int4-g16", strategy=strategy)
    default, rounded, exact = map(run, models)
    want = run(architectures.with_values_of(dense.double(), models[0]), torch.float64)
    assert torch.equal(default, rounded)
    assert_close(default, want, 2e-4)
    assert_close(exact, want, 2e-6)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_quantizing_while_loading_gives_the_same_model(kind, tmp_path):
    model, options = build(kind), {"overrides": {"*.0.*.down_proj": None}, "activation_scheme": "int8-channel"}
    model.save_pretrained(tmp_path / "dense")
    loaded = type(model).from_pretrained(tmp_path / "dense", quantization_config=LayeredConfig("int8-g16", **options))
    lmm.quantize_model(model, "int8-g16", **options)
    loaded.save_pretrained(tmp_path / "packed")
    for other in (loaded, lmm.load_pretrained(tmp_path / "packed")):
        assert [type(x) for x in stacks(other).values()] == [type(x) for x in stacks(model).values()]
        assert other.get_submodule(EXPERTS).activation_scheme == "int8-channel"
        assert_close(logits(other), logits(model), 1e-4)
    assert (
        lmm.load_pretrained(tmp_path / "packed", experts_implementation="eager").config._experts_implementation
        == "eager"
    )


def test_the_stored_sample_of_table_version_2():
    folder = SAMPLES / "version2"
    model = lmm.load_pretrained(folder)
    assert is_packed(model) and isinstance(model.model.embed_tokens.weight, lmm.QuantizedTensor)
    assert_close(logits(model), torch.tensor(json.loads((folder / "logits.json").read_text())), 1e-4)


def test_a_linear_router_is_quantized_only_if_it_is_named():
    name = "model.layers.0.mlp.shared_expert_gate"
    assert (
        lmm.quantize_model(build("qwen2_moe"), "int8-g16", overrides={"*": "int8-channel"}).dense[f"{name}.weight"]
        == "a router"
    )
    assert name in lmm.quantize_model(build("qwen2_moe"), None, overrides={"*_gate": "int8-channel"}).layers


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_lora_trains_through_packed_experts(kind):
    def gradients(model):
        torch.manual_seed(0)
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
        model(TOKENS, labels=TOKENS).loss.backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad]

    dense, model = build(kind), build(kind)
    lmm.quantize_model(model, "mxfp4")
    architectures.with_values_of(dense, model)
    for got, want in zip(gradients(model), gradients(dense), strict=True):
        assert_close(got, want, 1e-3)


def test_the_experts_compile_whole_warm_up_and_tune():
    model = build()
    lmm.quantize_model(model, "int4-g16")
    module, x = (
        model.get_submodule(EXPERTS),
        (torch.randn(3, 32), torch.tensor([[0, 3], [1, 2], [3, 2]]), torch.rand(3, 2)),
    )
    assert_close(torch.compile(module, backend="aot_eager", fullgraph=True)(*x), module(*x))
    with lmm.backend("interpreter"):
        lmm.warmup(module, up_to=3)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("torch_layered_mm.gpu.prepare.prepare", None)
            module(*x)
        first, second = cases_of(module, [3])
        assert (str(first), str(second)) == ("4x3x128x32 top-2 float32 int4-g16", "4x3x32x64 top-2 float32 int4-g16")
        times = iter([2.0, 1.0])
        (tuned,) = tuner.tune_cases([second], 3, False, torch.device("cpu"), lambda *_: next(times, 3.0))
        assert lmm.explain(torch.ones(3, 2, 64), module.down_proj.mT, ids=x[1]).strategy == tuned.strategy


def check_expert_parallelism(mesh):
    model, rank = build(), dist.get_rank()
    dense = copy.deepcopy(model)
    lmm.quantize_model(model, "uint4-g16")
    whole, own = architectures.with_values_of(dense, model).get_submodule(EXPERTS), model.get_submodule(EXPERTS)
    for name in ("gate_up_proj", "down_proj"):
        setattr(own, name, torch.nn.Parameter(getattr(own, name)[2 * rank : 2 * rank + 2], requires_grad=False))
    x, ids, weights = torch.randn(5, 32, requires_grad=True), torch.rand(5, 4).topk(2).indices, torch.rand(5, 2)
    results = [
        y
        for out in (own(x, ids - 2 * rank, weights), whole(x, ids, weights))
        for y in (out.detach(), *torch.autograd.grad(out.sum(), x))
    ]
    for got, want in zip(results[:2], results[2:], strict=True):
        dist.all_reduce(got)
        assert_close(got, want, 1e-4)


@pytest.mark.slow
def test_expert_parallelism_on_two_processes(tmp_path):
    assert not any(run_on_ranks("tests.hf.test_experts", ["check_expert_parallelism"], tmp_path).values())


class Mixture:
    """A checkpoint whose gate and up layers come from a producer's sample, with each one's scales changed."""

    def __init__(self, sample, kind, folder):
        parts, weight, self.quantization = read_sample(sample)
        n, k = weight.shape
        sizes = {"hidden_size": k, "intermediate_size": n, "moe_intermediate_size": n, "num_hidden_layers": 1}
        self.dense, self.folder = build(kind, **sizes), folder
        self.dense.save_pretrained(folder)
        self.tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
        self.layers = sorted(
            name[:-7] for name in self.tensors if re.search(r"experts.\d.(w1|w3|gate_proj|up_proj)", name)
        )
        scale = next(name for name in ("weight_scale_2", "scales", "weight_scale", "weight_scale_inv") if name in parts)
        for index, layer in enumerate(self.layers):
            factor = (1, -2, 4)[index % 3]
            self.dense.get_submodule(EXPERTS).gate_up_proj.data[index // 2].chunk(2)[index % 2].copy_(weight * factor)
            del self.tensors[f"{layer}.weight"]
            self.tensors |= {f"{layer}.{name}": x * factor if name == scale else x.clone() for name, x in parts.items()}

    def load(self):
        save_file(self.tensors, self.folder / "model.safetensors")
        config = json.loads((self.folder / "config.json").read_text()) | {"quantization_config": self.quantization}
        (self.folder / "config.json").write_text(json.dumps(config))
        return lmm.load_pretrained(self.folder)


@pytest.mark.parametrize(
    ("sample", "kind"),
    [("gptq-4", "mixtral"), ("gptq-3-desc-act", "mixtral"), ("awq", "qwen3_moe"), ("ct-pack-4-zero", "qwen3_moe"),
     ("fp8-block", "qwen3_moe"), ("ct-fp8-tensor", "mixtral"), ("modelopt-nvfp4", "mixtral")],
)  # fmt: skip
def test_quantized_experts_have_their_producer_s_values(sample, kind, tmp_path):
    mixture = Mixture(sample, kind, tmp_path)
    mixture.tensors[f"{mixture.layers[0]}.bias"] = torch.zeros(32)
    model = mixture.load()
    got, want = (each.get_submodule(EXPERTS).gate_up_proj for each in (model, mixture.dense))
    assert isinstance(got, lmm.QuantizedTensor) and model.config._experts_implementation == "layered"
    assert_close(got.dequantize(), want, 2**-8)
    assert_close(logits(model), logits(architectures.with_values_of(mixture.dense, model)), 1e-4)


def test_experts_that_cannot_be_stacked(tmp_path):
    mixture = Mixture("gptq-3-desc-act", "mixtral", tmp_path)
    last, whole = mixture.layers[-1], dict(mixture.tensors)
    mixture.tensors[f"{last}.g_idx"] = whole[f"{last}.g_idx"].flip(0)
    with pytest.raises(lmm.InvalidInputError, match="desc_act"):
        mixture.load()
    mixture.tensors = {name: x for name, x in whole.items() if not name.startswith(last)}
    with pytest.raises(lmm.InvalidInputError, match="lacks a layer of expert 3"):
        mixture.load()
    mixture.tensors[f"{last}.weight"] = mixture.dense.get_submodule(EXPERTS).gate_up_proj.data[3, 32:].clone()
    with pytest.warns(UserWarning, match="gate_up_proj is loaded dense"):
        assert_close(logits(mixture.load()), logits(mixture.dense), 1e-2)


def test_gpt_oss_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    dense = build("gpt_oss")
    tensors = {name: x.clone() for name, x in dense.state_dict().items()}
    for name, weight in stacks(dense).items():
        experts, k, n = tensors.pop(name).shape
        blocks, scales = (
            torch.randint(256, (experts, n, k // 32, 16)).byte(),
            torch.randint(121, 124, (experts, n, k // 32)).byte(),
        )
        weight.data = convert_moe_packed_tensors(blocks, scales).float()
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(
        json.dumps(dense.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    model = lmm.load_pretrained(tmp_path)
    assert is_packed(model)
    assert_close(logits(model), logits(dense), 1e-4)
