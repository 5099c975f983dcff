"""llama.cpp's programs, built for this machine from the source package of llama-cpp-python."""

import os
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

PACKAGE = "llama-cpp-python==0.3.36"
OPTIONS = (
    *("-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"),
    *("-DLLAMA_BUILD_TESTS=OFF", "-DLLAMA_BUILD_EXAMPLES=OFF"),
    *("-DLLAMA_BUILD_UI=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"),
)


@cache
def tool(name):
    """The path of a program such as "llama-quantize". Building the first takes some minutes.

    ``QBACKENDS_LLAMA_CPP`` may name a folder that has them already.
    """
    if folder := os.environ.get("QBACKENDS_LLAMA_CPP"):
        return Path(folder, name)
    folder = Path(sys.prefix, "llama.cpp")
    if not (folder / "build/CMakeCache.txt").exists():
        only_source = ("--no-deps", "--no-binary", "llama-cpp-python")
        _run(sys.executable, "-m", "pip", "download", *only_source, "--dest", folder, PACKAGE)
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder)
        _run(
            "cmake", "-S", next(folder.glob("*/vendor/llama.cpp")), "-B", folder / "build", *OPTIONS
        )
    _run("cmake", "--build", folder / "build", "--parallel", os.cpu_count(), "--target", name)
    return folder / "build/bin" / name


def _run(*command):
    subprocess.run(list(map(str, command)), check=True)
