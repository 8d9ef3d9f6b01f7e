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


@pytest.mark.parametrize("path", sorted(PACKAGE.glob("*/**/__init__.py")), ids=lambda path: path.parent.name)
def test_a_package_is_small_and_says_what_it_imports(path):
    assert "import" in ast.get_docstring(ast.parse(path.read_text()))
    assert len(list(path.parent.glob("*.py"))) <= 14


@pytest.mark.parametrize("path", [*PATHS, "torch_layered_mm:QuantizedTensor.from_parts"])
def test_a_public_function_documents_its_arguments(path):
    value = pkgutil.resolve_name(path)
    if isinstance(value, type) and issubclass(value, Exception | torch.Tensor):
        assert value.__doc__
        return
    entries = re.findall(r"^    ([\w, ]+): ", inspect.getdoc(value).partition("Args:")[2], re.MULTILINE)
    assert sorted(", ".join(entries).split(", ")) == sorted(inspect.signature(value).parameters)
