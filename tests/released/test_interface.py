"""What a program that follows a release's manual may use."""

import json
import pkgutil
from pathlib import Path

import pytest
import torch

from tests.released import interface

RELEASES = {
    path.parent.name: json.loads(path.read_text())
    for path in sorted(Path(__file__).with_name("samples").glob("*/interface.json"))
}


# CHANGELOG.md has the upgrade step of each.
NEW_DEFAULTS = {
    (name, "search KEYWORD_ONLY False"): "search KEYWORD_ONLY None" for name in ("quantize_model", "LayeredConfig")
}


def released(kind):
    return [
        pytest.param(name, value, id=f"{version} {name}")
        for version, described in RELEASES.items()
        for name, value in described[kind].items()
    ]


@pytest.mark.parametrize(("path", "old"), released("signatures"))
def test_a_signature_has_only_grown(path, old):
    current = interface.parameters(pkgutil.resolve_name(path))
    old = [NEW_DEFAULTS.get((path.partition(":")[2], each), each) for each in old]
    positional = [each for each in old if "POSITIONAL" in each]
    assert current[: len(positional)] == positional and set(old) <= set(current)
    assert not any(each.endswith("required") for each in set(current) - set(old))


def has_only_grown(old, new):
    """The old arguments are as they were and where they were, and each new one has a default."""
    before, after = (torch._C.parse_schema(text) for text in (old, new))
    for keyword in (False, True):
        was, now = (
            [(x.name, str(x.real_type), x.has_default_value(), x.default_value) for x in schema.arguments
             if x.kwarg_only == keyword]
            for schema in (before, after)
        )  # fmt: skip
        if now[: len(was)] != was or not all(has_default for _, _, has_default, _ in now[len(was) :]):
            return False
    return old.partition("->")[2] == new.partition("->")[2]


@pytest.mark.parametrize(("operator", "schema"), released("schemas"))
def test_a_schema_has_only_grown(operator, schema):
    assert has_only_grown(schema, interface.schema(operator))


@pytest.mark.parametrize(
    ("new", "is_allowed"),
    [
        ("a::f(Tensor x, int n=1, Tensor? y=None, *, str? s=None, bool b=False) -> Tensor", True),
        ("a::f(Tensor x, Tensor? y=None, int n=1, *, str? s=None) -> Tensor", False),
        ("a::f(Tensor x, int n=2, *, str? s=None) -> Tensor", False),
        ("a::f(Tensor z, int n=1, *, str? s=None) -> Tensor", False),
        ("a::f(Tensor x, int n=1, *, str? s=None, bool b) -> Tensor", False),
    ],
)
def test_what_counts_as_growth(new, is_allowed):
    assert has_only_grown("a::f(Tensor x, int n=1, *, str? s=None) -> Tensor", new) == is_allowed


@pytest.mark.parametrize(("command", "flags"), released("flags"))
def test_a_command_keeps_its_flags(command, flags):
    assert set(flags) <= set(interface.flags(command))
