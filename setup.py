"""Builds the Cython kernels and the recorder. Everything else is in pyproject.toml."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

NATIVE = Path("dlio/_native")

extensions = [
    Extension(
        f"dlio._native.{source.stem}",
        [str(source)],
        include_dirs=[str(NATIVE)],
        depends=[str(header) for header in sorted(NATIVE.glob("*.h"))],
        define_macros=[("_GNU_SOURCE", "1")],
        # No -march: one wheel serves every node of a cluster, and the kernels pick their instructions at run time.
        extra_compile_args=["-O2", "-g0"],
    )
    for source in sorted(NATIVE.glob("*.pyx"))
]

# The kernels share one copy of Cython's code for typed memoryviews. Each would otherwise compile and load its own.
# Cython also enters that module in sys.modules without its package, so its name must be one that nobody else has.
SHARED = "dlio._native._dlio_memoryviews"

kernels = cythonize(
    [*extensions, Extension(SHARED, [], extra_compile_args=["-O2", "-g0"])],
    shared_utility_qualified_name=SHARED,
    build_dir="build/cython",
    compiler_directives={"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True},
)

# This is no module, but the library that `dlio record` preloads into any program. It uses nothing of Python's.
recorder = Extension(
    "dlio._native.librecorder",
    [str(source) for source in sorted(NATIVE.glob("recorder/*.c"))],
    depends=[str(NATIVE / "recorder/recorder.h"), str(NATIVE / "tick_clock.h")],
    define_macros=[("_GNU_SOURCE", "1")],
    libraries=["dl", "pthread"],
    extra_compile_args=["-O2", "-g0"],
)

setup(
    ext_modules=[*kernels, recorder],
    options={"build_ext": {"parallel": os.cpu_count()}},
)
