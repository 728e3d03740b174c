"""Builds the Cython kernels. Everything else is in pyproject.toml."""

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

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        compiler_directives={"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
