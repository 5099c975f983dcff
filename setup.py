"""Builds the cpu backend's C extension. Everything else is in pyproject.toml.

The extension is optional: without it qbackends runs on its other backends. pip hides a failed
optional build, so QBACKENDS_REQUIRE_NATIVE=1 makes it fatal. QBACKENDS_OPENMP=0 links no OpenMP
library, as a wheel for other machines must not: the kernels find torch's own at run time.
"""

import os
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError

SOURCES = Path("plugins/qbackends_cpu/csrc")
# Without contraction every compiler rounds alike; the kernels fuse where they mean to.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-wrapv"]
# Free-threaded Python has no limited API, so there the extension is built for one version.
LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildNative(build_ext):
    """Tries with OpenMP, then without, and never leaves an older binary in place."""

    def run(self) -> None:
        for extension in self.extensions:
            Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().run()

    def build_extension(self, extension: Extension) -> None:
        Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        try:
            self._build(extension, ["-fopenmp"] * (os.environ.get("QBACKENDS_OPENMP") != "0"))
        except (BaseError, CCompilerError) as error:
            self.warn(f"building with OpenMP failed ({error}); trying without")
            self._build(extension, [])

    def _build(self, extension: Extension, openmp: list[str]) -> None:
        extension.extra_compile_args = [*FLAGS, *openmp]
        extension.extra_link_args = openmp
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "qbackends_cpu._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030A0000")] if LIMITED else [],
            py_limited_api=LIMITED,
            optional=os.environ.get("QBACKENDS_REQUIRE_NATIVE", "") in ("", "0"),
        )
    ],
    cmdclass={"build_ext": BuildNative},
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if LIMITED else {},
)
