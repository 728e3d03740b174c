"""`python3 install.py FOLDER [EXTRA ...]` installs the dlio that lies beside this file into a virtual environment.

The environment also sees the packages of the Python that runs this, so a base image's frameworks are used, and pip
fetches only what is missing. This file imports only the standard library, and an old Python can read it.
"""

import ctypes
import importlib.util
import os
import shlex
import subprocess
import sys
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path


def _kernels_load(wheel: Path) -> bool:
    with zipfile.ZipFile(wheel) as archive, tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:
        try:
            for name in (name for name in archive.namelist() if name.endswith(".so")):
                if not name.endswith(sysconfig.get_config_var("EXT_SUFFIX")):
                    return False
                ctypes.CDLL(archive.extract(name, scratch))
        except OSError:  # an older C library
            return False
    return True


def _inherit(folder: Path) -> None:
    """Do what system_site_packages would, also for a Python that is itself in a virtual environment."""
    outer = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    lines = [f"import site; [*map(site.addsitedir, {outer!r})]\n"]
    # An MPI wheel's library and its mpiexec are looked for only in the environment that runs.
    library = min(Path(sys.prefix, "lib").glob("libmpi.so.*"), default=None)
    mpiexec = Path(sys.prefix, "bin", "mpiexec")
    if library and mpiexec.exists():
        lines.append(f"import os; os.environ.setdefault('MPI4PY_LIBMPI', {str(library)!r})\n")
        (folder / "bin" / "mpiexec").write_text(f'#!/bin/sh\nexec {shlex.quote(str(mpiexec))} "$@"\n')
        (folder / "bin" / "mpiexec").chmod(0o755)
    Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}), "outer.pth").write_text("".join(lines))


def install(folder: Path, extras: str) -> None:
    if (folder / "installed").exists():
        return
    here = Path(__file__).resolve().parent
    (wheel,) = here.glob("dlio-*.whl")
    (sources,) = here.glob("dlio-*.zip")
    venv.create(folder, symlinks=True, with_pip=not importlib.util.find_spec("pip"))
    _inherit(folder)

    def pip(*words: str) -> None:  # in `here`, since pip finds meanings in a path's marks
        line = [str(folder / "bin" / "python"), "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
        subprocess.run([*line, *words], cwd=here, check=True)

    if _kernels_load(wheel):
        pip("--no-deps", "--ignore-installed", f"./{wheel.name}")  # the outer Python may have another dlio
        pip(f"./{wheel.name}{extras}")
    else:
        print(f"{wheel.name} does not fit this Python. Building dlio, which needs a C compiler.", file=sys.stderr)
        pip(f"./{sources.name}{extras}")
    (folder / "installed").touch()


if __name__ == "__main__":
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"dlio: error: dlio needs Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}.")
    try:
        install(Path(os.path.abspath(sys.argv[1])), f"[{','.join(sys.argv[2:])}]" if sys.argv[2:] else "")
    except subprocess.CalledProcessError:
        sys.exit("dlio: error: pip could not install dlio and what it needs. Its own message says why.")
