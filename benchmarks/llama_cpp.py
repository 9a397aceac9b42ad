"""llama.cpp's own tools, to make GGUF files as users get them and to compare logits with."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np


class LlamaCpp:
    """`tools` holds llama-quantize: an installation's bin, or build/bin. `source` holds convert_hf_to_gguf.py."""

    def __init__(self, tools, source):
        self.tools, self.source = Path(tools).resolve(), Path(source).resolve()
        for needed in (self.tools / "llama-quantize", self.source / "convert_hf_to_gguf.py"):
            if not needed.is_file():
                raise FileNotFoundError(f"{needed} is missing; name the folders of llama.cpp's programs and source")

    def convert(self, checkpoint_folder, out, outtype="f16", *options):
        converter = self.source / "convert_hf_to_gguf.py"
        _run(sys.executable, converter, checkpoint_folder, "--outfile", out, "--outtype", outtype.lower(), *options)
        return Path(out)

    def quantize(self, file, out, type):
        _run(self.tools / "llama-quantize", file, out, type)
        return Path(out)

    def split(self, file, out_prefix, tensors_per_part=100):
        """The parts in order: PREFIX-00001-of-0000N.gguf and so on."""
        with tempfile.TemporaryDirectory(dir=Path(out_prefix).parent) as folder:  # apart from an earlier run's parts
            prefix = Path(folder, Path(out_prefix).name)
            _run(self.tools / "llama-gguf-split", "--split-max-tensors", tensors_per_part, file, prefix)
            return [part.replace(Path(out_prefix).with_name(part.name)) for part in sorted(Path(folder).iterdir())]

    def logits(self, file, ids, step=16):
        """Float32, one row for each id, on the CPU with llama.cpp's default cache and attention.

        From a `step` of 32 tokens on, a build with BLAS multiplies in float32 instead of with ggml's own kernels.
        """
        with tempfile.TemporaryDirectory() as folder:
            program, out = Path(folder, "llama_logits"), Path(folder, "logits")
            self._compile(program)
            _run(program, file, out, step, *ids)
            return np.fromfile(out, np.float32).reshape(len(ids), -1)

    def _compile(self, program):
        # A program of its own: libllama's ggml must not share a process with the worker's.
        installed = self.tools.parent
        if (installed / "include/llama.h").is_file():
            headers, libraries = [installed / "include"], installed / "lib"
        else:
            headers, libraries = [self.source / "include", self.source / "ggml/include"], self.tools
        _run(
            os.environ.get("CC", "cc"),
            Path(__file__).with_name("llama_logits.c"),
            f'-DTOOLS="{self.tools}"',
            *(f"-I{folder}" for folder in headers),
            *(f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama", "-lggml", "-o", program),
        )


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise RuntimeError(f"{command[0]} ended with {done.returncode}:\n{(done.stdout + done.stderr)[-3000:]}")
