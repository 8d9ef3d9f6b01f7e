import json

import pytest
import torch

import torch_layered_mm as lmm
from torch_layered_mm.call.call import Call
from torch_layered_mm.cli import bench, doctor, main


def test_explain(capsys):
    assert main(["explain", "16x4096x4096", "--scheme", "INT4-g128", "--gpu", "A100", "--activation", "swiglu"]) == 0
    text = capsys.readouterr().out
    assert "a100: 108 multiprocessors" in text
    assert "lhs 8, rhs 32, out 8" in text
    assert main(["explain", "16x4096x4096", "--gpu", "l4"]) == 0
    assert "l4: 58 multiprocessors" in capsys.readouterr().out


@pytest.mark.skipif(torch.cuda.is_available(), reason="about a machine without a GPU")
@pytest.mark.parametrize("arguments", [["explain", "1x4096x4096", "--scheme", "int4-g32"], ["doctor", "--no-checks"]])
def test_a_command_speaks_of_this_machine(capsys, arguments):
    assert main(arguments) == 0
    text = capsys.readouterr().out
    assert "kernel" in text and "h100" not in text and "shared memory" not in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["explain", "16x4096"], "expected MxNxK"),
        (["explain", "16x64x63", "--scheme", "int4-g32"], "whole bytes"),
        (["explain", "16x64x64", "--strategy", "tma", "--gpu", "a100"], "use double_buffering"),
        (["explain", "16x64x64", "--scheme", "int4-b2x2x2x2"], "blocks for 4 axes"),
        (["explain", "4000000000x4000000000x4000000000"], "expected sizes of at most"),
        (["bench", "1x2x3", "--model", "m"], "one or the other"),
        (["bench", "--schemes", "int5"], "unknown scheme"),
        (["bench", "--json", "missing/out.json"], "--json"),
        (["tune"], "either shapes or --model"),
        (["tune", "1x2x3", "--tokens", "4"], "--tokens"),
        (["demo", "--prompt", "Hello"], "without --model"),
    ],
)
def test_bad_input_is_one_line_and_exit_code_2(capsys, arguments, message):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_doctor(capsys):
    assert main(["doctor"]) == 0
    text = capsys.readouterr().out
    assert f"torch {torch.__version__.partition('+')[0]}" in text
    assert f"0 of {len(doctor.CHECKS)} checks failed" in text


def test_doctor_fails_on_wrong_results(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "CHECKS", doctor.CHECKS[:1])
    monkeypatch.setattr(Call, "run", lambda call, run=Call.run: run(call) + 1)
    assert main(["doctor"]) == 1
    assert "FAILED: wrong values" in capsys.readouterr().out


@pytest.mark.full
@pytest.mark.parametrize("arguments", [[], ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]], ids=["block", "model"])
def test_demo(capsys, arguments):
    assert main(["demo", *arguments]) == 0
    text = capsys.readouterr().out
    assert text.count(", ok") == (7 if arguments else 12)
    assert "vector kernel" in text and ("tokens a second" if arguments else "PyTorch takes") in text


def test_bench_checks_and_then_times(capsys, tmp_path, monkeypatch):
    arguments = ["bench", "2x64x128", "--schemes", "int4-g32", "--json", str(path := tmp_path / "out.json")]
    assert main(arguments) == 0
    rows = json.loads(path.read_text())["results"]
    assert [(row["weight"], row["bytes"]) for row in rows] == [("PyTorch", 16384), ("dense", 16384), ("int4-g32", 4608)]
    assert all(row["seconds"] > 0 for row in rows) and "int4-g32" in capsys.readouterr().out

    monkeypatch.setattr(bench, "mm", lambda *operands, **options: -lmm.mm(*operands, **options))
    assert main(arguments) == 1
    assert "seconds" not in json.loads(path.read_text())["results"][-1]


@pytest.mark.full
def test_bench_on_a_language_model(capsys):
    assert main(["bench", "--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "--schemes", "int8-channel"]) == 0
    assert "tokens/s" in (text := capsys.readouterr().out) and float(text.rpartition("KL")[2]) < 0.05
