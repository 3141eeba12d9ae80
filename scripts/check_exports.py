"""Fail unless seqlab/ is what nbs/ exports and the notebooks are clean. The work is done in a copy."""

import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

FOLDERS = ("nbs", "seqlab")


def sources(root: Path) -> dict[Path, bytes]:
    paths = (
        path for folder in FOLDERS for path in (root / folder).rglob("*") if path.suffix in (".py", ".ipynb")
    )
    return {
        path.relative_to(root): path.read_bytes() for path in paths if ".ipynb_checkpoints" not in path.parts
    }


def stale_files(root: Path) -> list[Path]:
    with TemporaryDirectory() as scratch:
        copy = Path(scratch)
        shutil.copy(root / "settings.ini", copy)
        for folder in FOLDERS:
            shutil.copytree(root / folder, copy / folder)
        for module in (copy / "seqlab").rglob("*.py"):
            if module.name != "__init__.py":
                module.unlink()
        for command in ("nbdev_clean", "nbdev_export"):
            subprocess.run([Path(sys.executable).with_name(command)], cwd=copy, check=True)
        committed, fresh = sources(root), sources(copy)
    return sorted(path for path in committed | fresh if committed.get(path) != fresh.get(path))


if __name__ == "__main__":
    if stale := stale_files(Path.cwd()):
        sys.exit("Out of step with the notebooks; run `make export`:\n" + "\n".join(map(str, stale)))
    print("The exports match the notebooks.")
