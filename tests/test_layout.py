"""What makes the source easy to find one's way in, and that no linter checks."""

import ast
import collections
import pathlib

import bitfold

FILES = [p for p in pathlib.Path(bitfold.__file__).parent.rglob("*.py") if p.stem != "__init__"]


def repeated(names):
    return [name for name, count in collections.Counter(names).items() if count > 1]


def test_no_two_files_share_a_name():
    assert repeated(path.name for path in FILES) == []


def test_no_two_types_share_a_name():
    names = []
    for node in (node for path in FILES for node in ast.parse(path.read_bytes()).body):
        if isinstance(node, ast.ClassDef):
            names.append(node.name)
        elif isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            names.append(node.targets[0].id)
    names = [name.lstrip("_") for name in names]
    assert repeated(name for name in names if name[:1].isupper() and not name.isupper()) == []


def test_the_audits_types_are_found_under_the_function_that_has_its_name():
    assert isinstance(bitfold.audit(abs, 1), bitfold.audit.Audit)
    assert bitfold.audit.Audit is bitfold.Audit and "widened" in bitfold.audit.KINDS
