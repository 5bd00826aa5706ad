"""The extension under the sanitizers, and its bits on aarch64. Part of `make test-images`.

    python -m tests.images.native_checks [CASES]

It needs an x86-64 Linux with Debian's gcc, gcc-aarch64-linux-gnu and qemu-user, or their like.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from tests.images import files

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "src" / "stoker" / "images" / "native"
FLAGS = ["-O3", "-ffp-contract=off", "-fno-trapping-math", "-Wall", "-Wextra", "-Werror"]
TOOLS = "gcc", "aarch64-linux-gnu-gcc", "qemu-aarch64"


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def fuzz_with_sanitizers(folder, cases):
    extension = folder / "_kernels.so"
    sanitizers = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    headers = f"-I{sysconfig.get_paths()['include']}"
    sources = sorted(NATIVE.glob("*.c"))
    run(
        "gcc",
        "-shared",
        "-fPIC",
        "-g",
        *FLAGS,
        "-O1",
        *sanitizers,
        headers,
        *sources,
        "-o",
        extension,
    )
    # OpenCV throws C++ exceptions, whose runtime the sanitizer must find at its start.
    libraries = [
        run("gcc", f"-print-file-name={name}.so").strip() for name in ("libasan", "libstdc++")
    ]
    settings = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    command = sys.executable, "-m", "tests.images.fuzz", extension, cases
    print("Under the sanitizers,", run(*command, env=os.environ | settings), end="")


def write_scan(path, jpeg):
    """Pillow writes the four Huffman tables one after another, and then the scan."""
    tables = jpeg.split(b"\xff\xda")[0].split(b"\xff\xc4")[1:]
    data = jpeg[jpeg.index(b"\xff\xda") + 14 :]
    path.write_bytes(b"".join(table[3:].ljust(16 + 256, b"\0") for table in tables) + data)


def compare_with_aarch64(folder):
    scans = [folder / f"{quality}.scan" for quality in (30, 75, 100)]
    for scan in scans:
        write_scan(scan, files.photo(size=(160, 128), quality=int(scan.stem)))
    kernels = [
        NATIVE / f"{name}.c" for name in ("color", "huffman", "layout", "resample", "spatial")
    ]
    digests = []
    for compiler, runner in (("gcc", []), ("aarch64-linux-gnu-gcc", ["qemu-aarch64"])):
        program = folder / f"digest-{compiler}"
        run(
            compiler,
            "-static",
            *FLAGS,
            f"-I{NATIVE}",
            HERE / "digest.c",
            *kernels,
            "-lm",
            "-o",
            program,
        )
        digests.append(run(*runner, program, *scans).splitlines())
    for here, there in zip(*digests, strict=True):
        if here != there:
            sys.exit(f"aarch64 differs: {there}, and here {here}")
    assert [line.split()[1] for line in digests[0][-3:]] == ["80"] * 3, "not every MCU was read"
    print(f"On aarch64, all {len(digests[0])} digests agree")


if __name__ == "__main__":
    if missing := [tool for tool in TOOLS if not shutil.which(tool)]:
        sys.exit(f"Not installed: {', '.join(missing)}")
    with tempfile.TemporaryDirectory() as temporary:
        fuzz_with_sanitizers(Path(temporary), sys.argv[1] if len(sys.argv) > 1 else "3000")
        compare_with_aarch64(Path(temporary))
