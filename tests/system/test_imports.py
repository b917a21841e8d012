"""What importing the package does, and what its compiled code depends on."""

import ast
import shutil
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import datamodules
from tests.data import write

PACKAGE = Path(datamodules.__file__).parent


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def test_compiled_code_follows_a_change_in_what_it_calls(tmp_path):
    write(tmp_path, {"datamodules/__init__.py": "", "datamodules/system/__init__.py": ""})
    shutil.copy(PACKAGE / "system/jit.py", tmp_path / "datamodules/system")
    head = "from datamodules.system.jit import jit\n"
    write(tmp_path, {"datamodules/inner.py": f"{head}from datamodules.sizes import N\n@jit()\ndef f(): return N"})
    write(tmp_path, {"datamodules/outer.py": f"{head}from datamodules.inner import f\n@jit()\ndef g(): return f()"})
    outcomes = []
    for size in (1, 1, 22):
        write(tmp_path, {"datamodules/sizes.py": f"N = {size}"})
        outcomes.append(python("from datamodules.outer import g; print(g(), len(g.stats.cache_hits))"))
    assert outcomes == ["1 0", "1 1", "22 0"]


def test_importing_installs_no_fork_hook():
    code = """
import os, sys
callers, register = [], os.register_at_fork
os.register_at_fork = lambda **hooks: (callers.append(sys._getframe(1).f_globals["__name__"]), register(**hooks))
import datamodules
print(sorted({name.partition(".")[0] == "datamodules" for name in callers}))
"""
    assert python(f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}){code}") == "[False]"


def test_every_package_that_is_imported_is_declared():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["transformers"]]
    declared = {canonicalize_name(Requirement(each).name) for each in required}
    imported = set()
    for node in (node for path in PACKAGE.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            imported |= {each.name.partition(".")[0] for each in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    foreign = imported - sys.stdlib_module_names - {"datamodules"}
    assert {name for name in foreign if declared.isdisjoint(map(canonicalize_name, distributions[name]))} == set()
