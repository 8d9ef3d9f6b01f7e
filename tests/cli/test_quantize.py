"""`layered-mm quantize` does what it is asked, or refuses and leaves nothing."""

import os
import signal

import pytest
import torch

import torch_layered_mm as lmm
from tests.checkpoints.helpers import llama, logits
from tests.hf.twins import packed_names
from torch_layered_mm.cli import main, quantize

SCHEME = ["--scheme", "int4-g16"]


@pytest.fixture
def dense(tmp_path):
    llama().save_pretrained(tmp_path / "dense", max_shard_size="20KB")
    return tmp_path / "dense"


def run(model, out, *options):
    return main(["quantize", str(model), str(out), *options])


def test_every_file_but_the_weights_is_carried_over(dense, tmp_path):
    kept = ["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors", "colbert_linear.pt", "LICENSE"]
    for name in (*kept, "pytorch_model.bin", "onnx/model.onnx", ".git/HEAD"):
        (dense / name).parent.mkdir(exist_ok=True)
        (dense / name).write_text(name)
    out = tmp_path / "out"
    assert run(dense, out, *SCHEME) == 0
    written = {path.relative_to(out).as_posix() for path in out.rglob("*") if path.is_file()}
    assert written == {*kept, "config.json", "generation_config.json", "model.safetensors"}
    assert all((out / name).read_text() == name for name in kept)


def test_skip_takes_commas_and_out_may_be_the_current_folder(dense, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    assert run(dense, ".", *SCHEME, "--skip", "mlp,o_proj", "lm_head") == 0
    layers = {name.split(".")[-2] for name in packed_names(lmm.load_pretrained(".")) if "layers" in name}
    assert layers == {"q_proj", "k_proj", "v_proj"}


@pytest.mark.parametrize(
    ("options", "message"), [([*SCHEME, "--skip", "lm_haed"], "has no lm_haed"), ([], "--scheme is missing")]
)
def test_a_request_that_can_t_be_honoured_is_refused(options, message, dense, tmp_path, capsys):
    assert run(dense, tmp_path / "out", *options) == 2
    assert message in capsys.readouterr().err and os.listdir(tmp_path) == ["dense"]


def test_a_quantized_model_is_converted_and_never_rounded_again(dense, tmp_path, capsys):
    first = tmp_path / "first"
    assert run(dense, first, *SCHEME) == 0
    assert run(first, tmp_path / "second", "--scheme", "nf4-g16") == 2
    assert "in int4-g16 already" in capsys.readouterr().err
    assert run(first, tmp_path / "second", "--format", "compressed-tensors") == 0
    torch.testing.assert_close(
        *(logits(lmm.load_pretrained(tmp_path / x)) for x in ("first", "second")), atol=1e-3, rtol=0
    )


def test_a_nan_weight_is_named(tmp_path, capsys):
    model = llama()
    model.model.layers[1].mlp.up_proj.weight.data[3, 3] = torch.nan
    model.save_pretrained(tmp_path / "dense")
    assert run(tmp_path / "dense", tmp_path / "out", *SCHEME) == 2
    assert "layers.1.mlp.up_proj" in capsys.readouterr().err and os.listdir(tmp_path) == ["dense"]


def test_sigterm_leaves_nothing(dense, tmp_path, monkeypatch):
    write = quantize._write
    monkeypatch.setattr(quantize, "_write", lambda *arguments: (write(*arguments), signal.raise_signal(signal.SIGTERM)))
    with pytest.raises(SystemExit):
        run(dense, tmp_path / "out", *SCHEME)
    assert os.listdir(tmp_path) == ["dense"]
