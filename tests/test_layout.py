"""Rules about what may touch what, which import-linter cannot state. They read the source."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parent.parent / "src" / "recloom"
TREES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): ast.parse(path.read_text("utf-8"))
    for path in sorted(ROOT.rglob("*.py"))
}
PRIVATE_TORCH = "_torch.private"
# These are public, and have an underscore only to leave every other name free for a field.
NAMED_TUPLE = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
# A subclass of nn.Module is meant to use these on itself.
MODULE_PROTECTED = {"_apply", "_load_from_state_dict", "_modules", "_save_to_state_dict"}


def package(module):
    return module.partition(".")[0]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMED_TUPLE


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def is_own(attribute):
    return ast.unparse(attribute.value) in ("self", "cls", "super()")


def imported(tree):
    """Yield each dotted name that is imported anywhere, also for type checking, and its alias."""
    for node in nodes(tree, ast.Import):
        for alias in node.names:
            yield alias.name, alias.asname or package(alias.name)
    for node in nodes(tree, ast.ImportFrom):
        for alias in node.names:
            yield f"{node.module}.{alias.name}", alias.asname or alias.name


def imported_from_recloom(tree):
    names = (name for name, _ in imported(tree) if name.startswith("recloom."))
    return [name.removeprefix("recloom.") for name in names]


def members(tree):
    """Return the names of the methods and attributes that a module's classes define."""
    stores = (node for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Store))
    names = {node.attr for node in stores if is_own(node)}
    for statement in (each for kind in nodes(tree, ast.ClassDef) for each in kind.body):
        if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(statement.name)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            names |= {x.id for x in nodes(statement, ast.Name) if isinstance(x.ctx, ast.Store)}
    return names


def private_attributes(tree):
    return [node for node in nodes(tree, ast.Attribute) if is_private(node.attr)]


def place(module, node):
    return f"{module}:{node.lineno} {ast.unparse(node)}"


MEMBERS = {module: members(tree) for module, tree in TREES.items()}
OWNERS = defaultdict(set)  # of each member's name, the packages that define one
for _module, _names in MEMBERS.items():
    for _name in _names:
        OWNERS[_name].add(package(_module))


def test_no_hook_reads_the_runs_private_state():
    hidden = set(filter(is_private, MEMBERS["train.run"]))
    found = [
        place(module, node)
        for module, tree in TREES.items()
        for node in private_attributes(tree)
        if node.attr in hidden and not is_own(node)
        if package(module) == "train" or ast.unparse(node.value).endswith("run")
    ]
    assert found == []


def test_the_loop_reads_no_hooks_private_state():
    modules = ("train.checkpointer", "train.loop", "train.setup", "train.snapshot", "train.trainer")
    found = [place(m, x) for m in modules for x in private_attributes(TREES[m]) if not is_own(x)]
    assert found == []


def test_the_loops_modules_import_each_other_in_no_circle():
    modules = {module for module in TREES if package(module) == "train"}
    graph = {
        module: modules.intersection(
            each
            for name in imported_from_recloom(TREES[module])
            for each in (name, name.rpartition(".")[0])
        )
        for module in modules
    }
    assert "train.run" in graph["train.hook"]
    graphlib.TopologicalSorter(graph).prepare()  # which raises, and names the circle


def test_no_package_uses_anothers_private_members():
    """Types are not known here, so a name belongs to the packages whose classes define it."""
    found = []
    for module, tree in TREES.items():
        others = set(map(package, imported_from_recloom(tree))) - {package(module)}
        for node in private_attributes(tree):
            if module == PRIVATE_TORCH or is_own(node) or node.attr in MEMBERS[module]:
                continue
            if package(module) not in OWNERS[node.attr] or OWNERS[node.attr] & others:
                found.append(place(module, node))
    assert found == [], "Add a function to the owner's internals, or to _torch/private.py."


def test_no_package_imports_anothers_private_names():
    found = [
        f"{module}: {name}"
        for module, tree in TREES.items()
        for name in imported_from_recloom(tree)
        if package(name) != package(module) and any(map(is_private, name.split(".")[1:]))
    ]
    assert found == []


def test_pytorchs_private_names_are_in_one_module():
    found = []
    for module, tree in TREES.items():
        if module == PRIVATE_TORCH:
            continue
        from_torch = [(name, alias) for name, alias in imported(tree) if package(name) == "torch"]
        found += [f"{module}: {x}" for x, _ in from_torch if any(map(is_private, x.split(".")))]
        for node in private_attributes(tree):
            on_torch = package(ast.unparse(node)) in {alias for _, alias in from_torch}
            inherited = is_own(node) and not OWNERS[node.attr]
            if on_torch or (inherited and node.attr not in MODULE_PROTECTED):
                found.append(place(module, node))
    assert found == [], "Bind these in _torch/private.py."
