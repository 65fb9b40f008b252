"""Every exported name is in docs/api.md, and `help()` describes it."""

import inspect
import re
from pathlib import Path

import pytest

import regraft

REFERENCE_PATH = Path(__file__).parents[1] / "docs" / "api.md"


def test_reference_lists_every_exported_name():
    code_spans = re.findall(r"```.*?```|`[^`]+`", REFERENCE_PATH.read_text(encoding="utf-8"), re.DOTALL)
    identifiers = set(re.findall(r"\w+", " ".join(code_spans)))
    assert set(regraft.__all__) - identifiers == set()


@pytest.mark.parametrize("name", regraft.__all__)
def test_exported_name_has_docstring(name):
    exported = getattr(regraft, name)
    if not inspect.isclass(exported) and not inspect.isfunction(exported):
        pytest.skip("a type alias cannot have a docstring")
    assert exported.__doc__
    assert not exported.__doc__.startswith(f"{name}("), "dataclasses generated this docstring"
    for member_name in vars(exported):
        if not member_name.startswith(("_", "model_")):
            member = getattr(exported, member_name)
            if inspect.isroutine(member) or isinstance(member, property):
                assert inspect.getdoc(member), f"{name}.{member_name} has no docstring"
