"""What import-linter can't check."""

import ast
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
import torch

import torch_layered_mm as lmm
from tests.released.interface import PATHS

PACKAGE = Path(lmm.__file__).parent


def test_only_the_tables_of_decoders_know_e8m0():
    def knows(path):
        words = (
            getattr(node, key, None)
            for node in ast.walk(ast.parse(path.read_text()))
            for key in ("id", "attr", "value")
        )
        return not {"E8M0", "e8m0", "float8_e8m0fnu"}.isdisjoint(word for word in words if isinstance(word, str))

    found = {path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.py") if knows(path)}
    outside = {path for path in found if not path.startswith(("quant/", "checkpoints/"))}
    assert outside == {"cpu/kernels/numbers.py", "gpu/lower/stage.py", "gpu/kernels/decode.py"}


@pytest.mark.parametrize("path", [*PATHS, "torch_layered_mm:QuantizedTensor.from_parts"])
def test_a_public_function_documents_its_arguments(path):
    value = pkgutil.resolve_name(path)
    if isinstance(value, type) and issubclass(value, Exception | torch.Tensor):
        assert value.__doc__
        return
    entries = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(value).partition("Args:")[2], re.MULTILINE)
    assert sorted(", ".join(entries).split(", ")) == sorted(inspect.signature(value).parameters)
