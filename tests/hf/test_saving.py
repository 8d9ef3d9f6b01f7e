"""A save is whole or absent."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import torch_layered_mm as lmm
from tests.checkpoints.helpers import gpt2, llama, logits

SHARDED = {"max_shard_size": "4KB"}
STEPS = [(os, "replace"), (os, "link"), (os, "fsync"), (os, "unlink"), (shutil, "rmtree")]


def packed(scheme, **options):
    model = llama(num_hidden_layers=1, **options)
    lmm.quantize_model(model, scheme)
    return model


def write(model, folder, export, **options):
    lmm.export_pretrained(model, folder) if export else model.save_pretrained(folder, **options)


def before_each_step(patch, action):
    def step(original):
        return lambda *args, **kwargs: (action(), original(*args, **kwargs))[1]

    for owner, name in STEPS:
        patch.setattr(owner, name, step(getattr(owner, name)))


@pytest.mark.parametrize(
    ("first", "second", "export"),
    [(SHARDED, SHARDED, False), (SHARDED, {}, False), ({}, SHARDED, False), (SHARDED, {}, True)],
)
@pytest.mark.usefixtures("ieee_layers")
def test_a_kill_at_any_step_leaves_the_old_model_or_the_new(first, second, export, tmp_path, monkeypatch):
    """A kill leaves the folder as it is at that moment, so each moment is copied."""
    old, new, folder = packed("int4-g16"), packed("int8-channel", rms_norm_eps=0.1), tmp_path / "model"
    old.save_pretrained(folder, **first)
    moments = {}

    def copy():
        files = frozenset((path, path.stat().st_ino) for path in folder.rglob("*"))
        if files not in moments:
            moments[files] = Path(shutil.copytree(folder, tmp_path / str(len(moments))))

    with monkeypatch.context() as patch:
        before_each_step(patch, copy)
        write(new, folder, export, **second)

    def is_new(path):
        got = logits(lmm.load_pretrained(path))
        assert any(torch.allclose(got, logits(x), atol=1e-4) for x in (old, new))
        return torch.allclose(got, logits(new), atol=1e-4)

    found = [is_new(path) for path in (*moments.values(), folder)]
    assert found == sorted(found) and not found[0] and found[-2]
    assert not list(folder.glob(".*")) and "transformers_weights" not in (folder / "config.json").read_text()

    halfway = list(moments.values())[found.index(True)]  # transformers opens it too, and a later save tidies it
    if not export:
        assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(halfway)), logits(new))
    old.save_pretrained(halfway)
    assert not is_new(halfway)
    assert sorted(os.listdir(halfway)) == ["config.json", "generation_config.json", "model.safetensors"]


def test_a_full_disk_at_any_step_leaves_the_old_model_or_the_new(tmp_path, monkeypatch):
    old, new = packed("int4-g16"), packed("nf4-g16", rms_norm_eps=0.1)
    for failing in itertools.count():
        folder, steps = tmp_path / str(failing), itertools.count()
        old.save_pretrained(folder, **SHARDED)

        def fail(steps=steps, failing=failing):
            if next(steps) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            before_each_step(patch, fail)
            try:
                new.save_pretrained(folder)
                allowed = [new]
            except OSError:
                allowed = [old, new]
        got = logits(lmm.load_pretrained(folder))
        assert any(torch.equal(got, logits(x)) for x in allowed)
        if next(steps) <= failing:
            break
    assert failing > 5


def test_a_failed_save_into_a_new_folder_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="much"):
        packed("int4-g16").save_pretrained(tmp_path / "a" / "b", max_shard_size="much")
    assert not os.listdir(tmp_path)


def test_shards_of_two_saves_are_refused(tmp_path):
    for name in "ab":
        packed("int4-g16").save_pretrained(tmp_path / name, **SHARDED)
    shutil.copy(sorted((tmp_path / "b").glob("*.safetensors"))[-1], tmp_path / "a")
    with pytest.raises(lmm.InvalidInputError, match="shards of different saves"):
        lmm.load_pretrained(tmp_path / "a")


def test_a_save_replaces_older_weights_under_any_names_and_keeps_other_files(tmp_path):
    llama(num_hidden_layers=1).save_pretrained(tmp_path, **SHARDED)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    for file in set(index["weight_map"].values()):
        (tmp_path / file).rename(tmp_path / f"part{file}")
    index["weight_map"] = {name: f"part{file}" for name, file in index["weight_map"].items()}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "notes.safetensors").write_text("mine")
    (model := packed("int4-g16")).save_pretrained(tmp_path)
    assert torch.equal(logits(lmm.load_pretrained(tmp_path)), logits(model))
    assert sorted(path.name for path in tmp_path.glob("*.safetensors*")) == ["model.safetensors", "notes.safetensors"]


@pytest.mark.parametrize("export", [False, True])
def test_a_model_is_not_written_beside_an_adapter(export, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(lmm.InvalidInputError, match="holds an adapter"):
        write(packed("int4-g16"), tmp_path, export)
    assert os.listdir(tmp_path) == ["adapter_config.json"]


@pytest.mark.parametrize("scheme", [None, "int4-g16"])
def test_a_loaded_model_outlives_its_file(scheme, tmp_path):
    model = packed(scheme) if scheme else llama()
    model.save_pretrained(tmp_path)
    loaded, path = lmm.load_pretrained(tmp_path), tmp_path / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.allclose(logits(loaded), logits(model), atol=1e-5)


def test_a_dense_gpt2_is_saved_as_transformers_wrote_it(tmp_path):
    gpt2().save_pretrained(tmp_path / "first")
    lmm.load_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    first, second = ((tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "second"))
    assert first == second


def test_a_generation_config_that_transformers_loads_but_won_t_save(tmp_path):
    model = packed("int4-g16")
    model.generation_config.temperature = 0.6
    model.save_pretrained(tmp_path)
    assert lmm.load_pretrained(tmp_path).generation_config.temperature == model.generation_config.temperature == 0.6
