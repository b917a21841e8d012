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
from tests.data import jpeg, tar, write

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


def test_windows_gets_a_clear_message():
    code = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); sys.platform = 'win32'; import datamodules"
    assert "use WSL" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_without_a_folder_to_write_to(tmp_path, monkeypatch):
    """Not even root can make a folder within a file, so those stand in for folders that are read-only."""
    shutil.copytree(PACKAGE, tmp_path / "datamodules", ignore=shutil.ignore_patterns("__pycache__"))
    for package in list(tmp_path.rglob("__init__.py")):
        package.with_name("__pycache__").touch()
    tar(tmp_path / "a.tar", {"0.jpg": jpeg(0), "0.cls": "4"})
    for name in ("DATAMODULES_HOME", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", "/dev/null")
    code = "import datamodules as d; print(d.__file__, d.WebDatasetDataModule('a.tar', val_split=0).num_classes)"
    assert python(code) == f"{tmp_path}/datamodules/__init__.py 5"


def test_torch_still_works_in_a_process_that_is_forked_after_the_import(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    code = """
import os, signal, torch, datamodules
if not os.fork():
    signal.alarm(30)
    os._exit(int(torch.ones(1 << 20).exp().sum() < 0))
print(os.wait()[1])
"""
    assert python(f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}){code}") == "0"
