"""Tests that every class and public method is explained. Ruff checks the public functions."""

import ast
import inspect
from importlib import import_module

from tests.support import ROOT


def classes():
    """Yields each class at the top of a module, as the module's name and the class's syntax."""
    for package in ("clients", "strategies", "fugas_app"):
        for file in sorted((ROOT / package).rglob("*.py")):
            module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
            for node in ast.parse(file.read_bytes()).body:
                if isinstance(node, ast.ClassDef):
                    yield module.removesuffix(".__init__"), node


def is_explained_by_a_base(module, class_name, method):
    bases = getattr(import_module(module), class_name).__mro__[1:]
    return any(inspect.getdoc(vars(base)[method]) for base in bases if method in vars(base))


def test_every_class_and_public_method_has_a_docstring_or_inherits_the_methods():
    unexplained = []
    for module, node in classes():
        if not ast.get_docstring(node):
            unexplained.append(f"{module}.{node.name}")
        unexplained += [
            f"{module}.{node.name}.{method.name}"
            for method in node.body
            if isinstance(method, ast.FunctionDef)
            and not method.name.startswith("_")
            and not ast.get_docstring(method)
            and not is_explained_by_a_base(module, node.name, method.name)
        ]
    assert not unexplained, "\n".join(unexplained)
