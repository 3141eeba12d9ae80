"""Install torch. Where there is no GPU take the CPU build, as the default one brings gigabytes of CUDA."""

import shutil
import subprocess
import sys
from importlib.util import find_spec

CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def install(*arguments: str, quiet: bool = False) -> bool:
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *arguments]
    return subprocess.run(command, stderr=subprocess.DEVNULL if quiet else None, check=False).returncode == 0


def main(requirement: str) -> bool:
    if find_spec("torch"):
        return True
    if sys.platform != "linux" or shutil.which("nvidia-smi"):
        return install(requirement)
    # pip may be set up with a mirror that has the CPU build; otherwise it comes from its makers.
    cpu_build = f"{requirement}+cpu"
    return install(cpu_build, quiet=True) or install(cpu_build, "--extra-index-url", CPU_BUILDS)


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1]))
