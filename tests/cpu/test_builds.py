"""The C code under each compiler, under sanitizers, under emulation, and with no compiler."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from helpers import run_python

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
SOURCES = ROOT / "plugins/qbackends_cpu/csrc"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ARM = ["-static", "-O3"]
# Inlined and unrolled, emulated or instrumented kernels take many minutes to compile.
X86 = ["-mavx2", "-mfma", "-mf16c", "-O0", "-Dalways_inline=unused"]
# A model, and what doctor says, with the package that the test has just built.
PROGRAM = """
    import sys, torch, qbackends
    from qbackends.cli import diagnosis

    finders = sys.meta_path  # an editable install's would find the extension in the checkout
    sys.meta_path = [finder for finder in finders if "editable" not in repr(finder)]
    import qbackends_cpu
    sys.meta_path = finders

    model = qbackends.apply(torch.nn.Sequential(torch.nn.Linear(64, 48)), "int4")
    x = torch.randn(3, 64)
    torch.testing.assert_close(model(x), x @ model[0].weight.T + model[0].bias, atol=0.05, rtol=0)
    print(qbackends_cpu.__file__, f"backend={model[0].backend}", diagnosis._verdict("cpu"))
"""

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the tools are set up for x86")


def need(*tools):
    """Skip without a tool, unless QBACKENDS_REQUIRE_NATIVE says that this run must be whole."""
    for tool in tools:
        if not (shutil.which(tool) or Path(tool).exists()):
            strict = os.environ.get("QBACKENDS_REQUIRE_NATIVE", "") not in ("", "0")
            (pytest.fail if strict else pytest.skip)(f"{tool} is not installed")


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_package(folder):
    package = folder / "plugins/qbackends_cpu"
    return shutil.copytree(SOURCES.parent, package, ignore=shutil.ignore_patterns("*.so"))


def build_package(folder, **environment):
    """Run a copy of setup.py on a copy of the plugin. Gives the result and the import path."""
    shutil.copy(ROOT / "setup.py", folder)
    package = copy_package(folder)
    (package / "_native.abi3.so").write_text("an older build")
    result = subprocess.run(
        [sys.executable, "setup.py", "build_ext", "--build-lib", "plugins"],
        cwd=folder,
        env=os.environ | {"QBACKENDS_REQUIRE_NATIVE": "1"} | environment,
        capture_output=True,
        text=True,
    )
    return result, package.parent


def build_twins(folder, compiler, *flags):
    sources = [path for path in SOURCES.glob("*.c") if path.name != "module.c"]
    warnings = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter", "-Wno-psabi"]
    program = folder / "twins"
    run(
        *(compiler, "-std=gnu11", "-ffp-contract=off", *warnings, *flags, f"-I{SOURCES}"),
        *(*sources, HERE / "native/twins.c", "-o", program, "-lm"),
    )
    return program


def test_without_a_compiler_the_build_succeeds_the_model_runs_and_doctor_says_why(tmp_path):
    result, path = build_package(tmp_path, CC="no-such-compiler", QBACKENDS_REQUIRE_NATIVE="0")
    assert result.returncode == 0, result.stderr
    result = run_python("-c", PROGRAM, path=path)
    assert result.returncode == 0, result.stderr
    assert "backend=cpu" not in result.stdout
    for words in (str(path), "unavailable", "was not built", "Install a C compiler"):
        assert words in result.stdout


def test_a_failed_build_is_fatal_on_request(tmp_path):
    result, _ = build_package(tmp_path, CC="no-such-compiler")
    assert result.returncode != 0
    assert "no-such-compiler" in result.stderr


@pytest.mark.slow
def test_clang_builds_the_extension(tmp_path):
    need("clang")
    result, path = build_package(tmp_path, CC="clang", LDSHARED="clang -shared")
    assert result.returncode == 0, result.stderr
    output = run_python("-c", PROGRAM, path=path).stdout
    for words in (str(path), "backend=cpu", "'ok'", "Clang", "torch's OpenMP pool"):
        assert words in output


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_emulated_vnni_equals_the_portable_twin(tmp_path, compiler):
    need(compiler, "/usr/include/simde")
    program = build_twins(tmp_path, compiler, *X86, "-include", HERE / "native/emulated.h")
    assert run(program, "500").split() == ["avx512vnni", "avxvnni", "avx2", "portable"]


@pytest.mark.slow
@on_x86
@pytest.mark.parametrize("compiler", ["aarch64-linux-gnu-gcc", "clang"])
def test_emulated_neon_equals_the_portable_twin(tmp_path, compiler):
    need(compiler, "aarch64-linux-gnu-gcc", "qemu-aarch64")
    target = ["--target=aarch64-linux-gnu"] if compiler == "clang" else []
    program = build_twins(tmp_path, compiler, *ARM, *target)
    assert run("qemu-aarch64", "-cpu", "max", program, "500").split() == ["neon", "portable"]
    # This core has no dot products, so it must be given the portable code.
    assert run("qemu-aarch64", "-cpu", "cortex-a53", program, "1").split() == ["portable"]


@pytest.mark.slow
@on_x86
def test_sanitizers_pass_exact_buffers_and_the_python_tests(tmp_path):
    need("gcc")
    flags = ["-std=gnu11", "-ffp-contract=off", "-fPIC", *X86, *SANITIZE, f"-I{SOURCES}"]
    headers = f"-I{sysconfig.get_path('include')}"
    run("gcc", *flags, headers, "-c", *SOURCES.glob("*.c"), cwd=tmp_path)
    kernels = [path for path in tmp_path.glob("*.o") if path.name != "module.o"]
    run("gcc", *flags, *kernels, HERE / "native/twins.c", "-o", tmp_path / "twins", "-lm")
    assert run(tmp_path / "twins", "500").split()[-2:] == ["avx2", "portable"]

    library = copy_package(tmp_path) / "_native.abi3.so"
    run("gcc", *flags, "-shared", *kernels, tmp_path / "module.o", "-o", library)
    # libstdc++ too, or the sanitizer cannot pass on the exceptions that torch throws.
    first = [run("gcc", f"-print-file-name={n}").strip() for n in ("libasan.so", "libstdc++.so.6")]
    script = f"""
        import sys, pytest, qbackends_cpu._native as native

        assert native.__file__ == {str(library)!r}, native.__file__
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *sys.argv[1:]]))
    """
    result = run_python(
        *(
            "-c",
            script,
            *(HERE / f"test_{name}.py" for name in ("kernels", "threads")),
            *(HERE.parent / "decode/test_families.py", HERE.parent / "decode/test_generate.py"),
            HERE.parent / "conformance/test_decoder_faults.py",
        ),
        path=library.parents[1],
        LD_PRELOAD=" ".join(first),
        ASAN_OPTIONS="detect_leaks=0",  # Python and torch keep memory until the process ends
    )
    assert result.returncode == 0, result.stdout + result.stderr
