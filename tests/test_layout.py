"""The rules that keep the source easy to find one's way in. pyproject.toml has those about imports."""

import ast
import re
from collections import Counter, defaultdict

from tests.support.manifests import ROOT

PARTS = ("cli", "core", "gateway", "operator", "worker")
MODULES = {
    path.relative_to(ROOT): ast.parse(path.read_text()) for part in PARTS for path in (ROOT / part).rglob("*.py")
}


def type_names(module):
    """Classes, and aliases such as `Json = dict[str, Any]`."""
    for node in module.body:
        if isinstance(node, ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign) and re.fullmatch(r"_?[A-Z]\w*[a-z]\w*", name := ast.unparse(node.targets[0])):
            yield name


def test_no_folder_has_more_than_fifteen_modules():
    counts = Counter(path.parent for path in MODULES if not path.name.startswith("__"))
    assert {folder: count for folder, count in counts.items() if count > 15} == {}


def test_no_type_name_is_defined_twice():
    places = defaultdict(list)
    for path, module in MODULES.items():
        for name in type_names(module):
            places[name.lstrip("_")].append(str(path))
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


def test_each_module_and_public_class_says_what_it_is():
    silent = [str(path) for path, module in MODULES.items() if not ast.get_docstring(module)]
    for path, module in MODULES.items():
        classes = [node for node in module.body if isinstance(node, ast.ClassDef) and not node.name.startswith("_")]
        silent += [f"{path}: {node.name}" for node in classes if not ast.get_docstring(node)]
    assert silent == []


def test_each_file_that_the_manual_links_to_exists():
    missing = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text()):
            if not (page.parent / target).exists():
                missing.append(f"{page.name}: {target}")
    assert missing == []
