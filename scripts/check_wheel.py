"""Build the wheel, install it in a new environment, and use it away from the checkout, as a user would."""

import ast
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]
# Imported only where the user has them: the extras, and sil-machine for `seqlab.compat`.
OPTIONAL = {"bitsandbytes", "ctranslate2", "distributed", "machine"}
IMPORT_ALL = "import importlib, sys; [importlib.import_module(name) for name in sys.argv[1:]]"


def run(*command: str | Path, folder: Path) -> None:
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if status := subprocess.run(command, cwd=folder, env=variables, check=False).returncode:
        sys.exit(status)


def build(python: Path, scratch: Path) -> Path:
    """The wheel, built from a copy, as what an earlier build left could stand in for a missing file."""
    left_over = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info")
    source = shutil.copytree(ROOT / "seqlab", scratch / "source/seqlab", ignore=left_over).parent
    for name in ("setup.py", "settings.ini", "pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    files = {path.relative_to(source).as_posix() for path in source.glob("seqlab/**/*") if path.is_file()}
    run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", source, folder=scratch)
    [wheel] = scratch.glob("*.whl")
    with ZipFile(wheel) as archive:
        if missing := files - set(archive.namelist()):
            sys.exit(
                f"The wheel lacks {', '.join(sorted(missing))}. See packages and package_data in setup.py."
            )
    return wheel


def modules_used() -> list[str]:
    """Each module of seqlab, and each package that one of them imports, even within a function."""
    names = set()
    for path in ROOT.glob("seqlab/**/*.py"):
        names.add(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                names.add(node.module.partition(".")[0])
    return sorted(names - OPTIONAL - sys.stdlib_module_names)


def main(torch: str) -> None:
    with TemporaryDirectory() as name:
        scratch = Path(name)
        venv.create(scratch / "venv", with_pip=True)
        python = scratch / "venv/bin/python"
        wheel = build(python, scratch)
        run(python, ROOT / "scripts/install_torch.py", torch, folder=scratch)
        run(python, "-m", "pip", "install", "--quiet", "--no-compile", wheel, folder=scratch)
        run(python, "-c", IMPORT_ALL, *modules_used(), folder=scratch)
        run(python.with_name("seqlab"), "demo", "--steps", "3", folder=scratch)
    print(f"{wheel.name} installs, and runs the demo.")


if __name__ == "__main__":
    main(*sys.argv[1:])
