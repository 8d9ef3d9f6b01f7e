"""What trains can be saved and resumed through the library that trained it."""

import accelerate
import pytest
import safetensors.torch
import torch
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import TOKENS, llama, logits
from tests.hf.twins import assert_same_change, letters, packed_names, trained, twins, with_lora
from tests.quant.reference import assert_close, values_of

pytestmark = pytest.mark.filterwarnings("ignore:a weight in .* has become dense", "ignore:.*pin_memory")
PLAIN = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "optim": "sgd", "learning_rate": 0.1}
TEXTS = ["a b c d", "e f g a", "m l k j", "b b h i"]


def trainer(model, part, folder, **options):
    for name, weight in model.named_parameters():
        weight.requires_grad_(part in name)
    rows = [{"input_ids": row, "labels": row} for row in (TOKENS + torch.arange(4)[:, None])]
    steps = {"max_steps": 3, "save_steps": 1, "per_device_train_batch_size": 1}
    arguments = transformers.TrainingArguments(folder, **PLAIN | steps | options)
    return transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:1])


@pytest.mark.parametrize(
    ("part", "options"),
    [("norm", {}), ("lm_head", {"overrides": {"*embed_tokens": "int8-channel", "*.o_proj": "nvfp4"}})],
)
@pytest.mark.slow
def test_trainer_resumes(part, options, tmp_path):
    (first, dense), second = twins(llama, **options), twins(llama, **options)[0]
    before = logits(dense)
    trainer(dense, part, tmp_path / "dense").train()
    trainer(first, part, tmp_path / "first").train()
    trainer(second, part, tmp_path / "second").train(str(tmp_path / "first" / "checkpoint-2"))
    assert_same_change(logits(second), logits(dense), before)
    assert packed_names(second) == packed_names(first) != set()


def test_trainer_puts_the_best_model_back(tmp_path):
    models = twins(llama)
    before = logits(models[1])
    best = {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 1, "greater_is_better": True}
    for name, model in zip(("packed", "dense"), models, strict=True):
        run = trainer(model, "norm", tmp_path / name, **best)
        run.train()
        assert not run.state.best_model_checkpoint.endswith("-3")
    assert_same_change(*map(logits, models), before)


def test_the_parts_of_another_scheme_are_refused(tmp_path):
    twins(llama, "nf4-g16")[0].save_pretrained(tmp_path)
    model = twins(llama, "int4-g16")[0]  # its parts have the same shapes
    want = values_of(model.lm_head.weight)
    with pytest.raises(lmm.InvalidInputError, match="doesn't fit a weight in int4-g16"):
        model.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"), strict=False)
    assert torch.equal(values_of(model.lm_head.weight), want)


@pytest.mark.slow
def test_trl(tmp_path):
    import datasets
    import trl

    models = twins(llama)
    before = logits(models[1])
    for model in models:
        trl.SFTTrainer(
            with_lora(model, task_type="CAUSAL_LM"),
            args=trl.SFTConfig(tmp_path, max_steps=2, bf16=False, save_steps=1, **PLAIN),
            train_dataset=datasets.Dataset.from_dict({"text": TEXTS}),
            processing_class=letters(),
        ).train()
    assert_same_change(*(logits(model.eval()) for model in models), before)
    assert len(packed_names(models[0])) == 16


def test_accelerate_saves_and_loads_its_state(tmp_path):
    accelerator = accelerate.Accelerator(cpu=True)
    model = trained(accelerator.prepare(with_lora(twins(llama)[0])))
    want, names = logits(model), packed_names(model)
    accelerator.save_state(tmp_path)
    later = logits(trained(model))
    accelerator.load_state(tmp_path)
    assert_same_change(logits(model), want, later)
    assert packed_names(model) == names


def test_safetensors_gets_the_values(tmp_path):
    packed, dense = twins(llama)
    safetensors.torch.save_model(packed, tmp_path / "model.safetensors")
    stored = safetensors.torch.load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(stored, dict(dense.state_dict()))


@pytest.mark.slow
@pytest.mark.usefixtures("ieee_layers")
def test_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer, models

    llama().model.save_pretrained(tmp_path / "encoder")
    letters().save_pretrained(tmp_path / "encoder")

    def build():
        torch.manual_seed(0)
        stages = [models.Transformer(str(tmp_path / "encoder")), models.Pooling(32), models.Dense(32, 16)]
        return SentenceTransformer(modules=stages, device="cpu")

    packed, dense = twins(build)
    packed.save(str(tmp_path / "saved"), create_model_card=False)
    loaded = SentenceTransformer(str(tmp_path / "saved"), device="cpu")
    assert_close(*(x.encode(TEXTS, convert_to_tensor=True) for x in (loaded, dense)), 1e-4)
    assert len(packed_names(loaded)) == 15


@pytest.mark.slow
def test_diffusers_saves_and_offloads_to_disk(tmp_path):
    import diffusers

    def build():
        torch.manual_seed(0)
        sizes = {"num_attention_heads": 1, "num_layers": 1, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6)}
        widths = dict.fromkeys(
            ("attention_head_dim", "in_channels", "joint_attention_dim", "pooled_projection_dim"), 16
        )
        return diffusers.FluxTransformer2DModel(**sizes, **widths).eval()

    @torch.no_grad()
    def run(model):
        x, places = torch.arange(64.0).view(1, 4, 16).sin(), torch.arange(12.0).view(4, 3)
        return model(x, x.flip(1), x[:, 0], torch.tensor([0.3]), places, places).sample

    packed, dense = twins(build)
    packed.save_pretrained(tmp_path / "saved")
    assert_close(run(type(packed).from_pretrained(tmp_path / "saved")), run(dense), 1e-4)
    offloading = {"num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path / "disk")}
    packed.enable_group_offload(torch.device("cpu"), **offloading)
    for _ in range(2):
        assert_close(run(packed), run(dense), 1e-4)
