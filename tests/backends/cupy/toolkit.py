"""NVIDIA's compiler, headers and disassembler, used without a GPU."""

import io
import os
import re
import shutil
import subprocess
import tempfile
from collections import defaultdict
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest


def require(what, present):
    """Skip where a tool cannot be had. In CI that is a failure."""
    if present:
        return
    message = f"{what} is missing; see tests/requirements/cuda*.txt"
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message)


def installed(package, path):
    """Locate a file or folder of a wheel."""
    try:
        found = Path(metadata.distribution(package).locate_file(path))
    except metadata.PackageNotFoundError:
        found = None
    require(package, found is not None and found.exists())
    return found


def cuda_headers():
    installed("nvidia-cuda-crt", "nvidia/cu13/include/crt")
    installed("nvidia-cuda-cccl", "nvidia/cu13/include/nv")
    return installed("nvidia-cuda-runtime", "nvidia/cu13/include")


def cute_headers():
    cute = installed("nvidia-cutlass", "cutlass_library/source/include")
    return [cute, cuda_headers(), cuda_headers() / "cccl"]


def host_compiler():
    compiler = shutil.which("g++")
    require("g++", compiler)
    return compiler


_mnemonics = defaultdict(dict)  # by architecture and opcode


class Cubin(NamedTuple):
    binary: bytes
    mangled_name: str
    log: str

    @cache  # noqa: B019 (cubins are kept anyway)
    def dump(self, option):
        tool = installed("nvidia-cuda-cuobjdump", "nvidia/cu13/bin/cuobjdump")
        installed("nvidia-cuda-nvdisasm", "nvidia/cu13/bin/nvdisasm")
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.binary + b"\0")  # CuPy drops the last byte.
            file.flush()
            return subprocess.run(
                [tool, option, file.name],
                env={**os.environ, "PATH": str(tool.parent)},
                capture_output=True,
                text=True,
                check=True,
            ).stdout

    def instructions(self):
        return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.+?)\s*;", self.dump("-sass"))

    def opcodes(self, wanted):
        """Return those of the wanted mnemonics that the code has.

        The disassembler takes most of a second, so it runs only if what it has said of
        earlier code for the same GPU does not account for them all.
        """
        known = _mnemonics[re.search(r"sm_\d+", self.log)[0]]
        opcodes = self._opcode_bits()
        if not wanted <= set(map(known.get, opcodes)):
            for opcode, text in zip(opcodes, self.instructions(), strict=True):
                mnemonic = re.match(r"(?:@\S+ )?\s*(\w+)", text)[1]
                names = {known.setdefault(opcode, mnemonic), mnemonic}
                assert len(names) == 1 or not names & wanted, f"{names} share an opcode"
        return wanted & set(map(known.get, opcodes))

    def _opcode_bits(self):
        """An instruction is four words, and the first ends in its opcode."""
        sections = re.findall(r"\n\.text\..*\n.*\n((?:0x.*\n)+)", self.dump("-elf"))
        return [int(word, 16) & 0xFFF for word in "".join(sections).split()[::4]]

    def parameter_sizes(self):
        """List the sizes of the kernel's parameters, as the driver will copy them."""
        sections = self.dump("-elf").split("\n.nv.info.")
        (info,) = (x for x in sections[1:] if x.split()[0] == self.mangled_name)
        found = re.findall(r"Ordinal\s*:.*?Size\s*: (0x[0-9a-f]+)", info)
        return [int(size, 16) for size in found]

    def count(self, what):
        """Read one of ptxas's figures, such as "registers" or "bytes spill stores"."""
        return max(map(int, re.findall(rf"(\d+) {what}", self.log)))


def compile_cubin(source, name, capability, include=None):
    """Compile as RawModule would on such a GPU, or with other include folders.

    RawModule itself asks for a device, so this takes the same steps through
    CuPy's private functions. The requirements pin its version.
    """
    installed("cupy-cuda13x", "cupy")
    installed("nvidia-cuda-nvrtc", "nvidia/cu13/lib")
    from cupy._core.core import assemble_cupy_compiler_options
    from cupy.cuda.compiler import _NVRTCProgram

    if include is None:
        options = assemble_cupy_compiler_options(())
    else:
        options = ("--std=c++17", *(f"-I{folder}" for folder in include))
    options += (
        "-ftz=true",
        f"-arch=sm_{capability}",
        "--device-as-default-execution-space",
        "--ptxas-options=-v",
    )
    log = io.StringIO()
    program = _NVRTCProgram(
        source, "kernel.cu", name_expressions=[name], method="cubin"
    )
    binary, names = program.compile(options, log)
    return Cubin(binary, names[name], log.getvalue())
