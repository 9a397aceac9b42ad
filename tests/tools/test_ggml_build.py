"""What the package's build decides before it compiles ggml: which back ends, and from which archive."""

import os
import subprocess
import sys

import pytest

from tests.support.manifests import ROOT
from tools.ggml import fetch, toolkits


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A Linux machine with nothing on it. Calling it installs a program."""
    for name in ("CMAKE_ARGS", "CUDACXX", "CUDA_ARCHITECTURES", "VULKAN_HEADERS"):
        monkeypatch.delenv(name, raising=False)
    for name in ("PATH", "CUDA_HOME", "VULKAN_SDK"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr("platform.system", lambda: "Linux")

    def install(name, script=""):
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)

    return install


def test_a_toolkit_without_a_card_is_not_used(machine, tmp_path):
    machine("nvcc")
    machine("nvidia-smi", "exit 9")
    assert toolkits.choose(tmp_path) == toolkits.Choice()


def test_cuda_is_compiled_for_the_cards_that_are_there(machine, tmp_path):
    machine("nvcc")
    machine("nvidia-smi", "echo 8.6; echo 12.0; echo 8.6")
    choice = toolkits.choose(tmp_path)
    assert (choice.back_ends, choice.environment["CUDA_ARCHITECTURES"]) == (["cuda"], "120-real;86-real")


def test_a_card_without_cublas_is_told_of_and_falls_to_vulkan(machine, tmp_path):
    machine("nvcc", "exit 1")
    machine("nvidia-smi", "echo 9.0")
    machine("glslc")
    (tmp_path / "include/spirv").mkdir(parents=True)
    (tmp_path / "include/vulkan").mkdir()
    (tmp_path / "include/vulkan/vulkan_core.h").write_text("VK_EXT_layer_settings")
    choice = toolkits.choose(tmp_path)
    assert (choice.back_ends, "needs cuBLAS" in choice.lacking[0]) == (["vulkan"], True)


def test_cmake_args_overrule_what_is_found(machine, tmp_path, monkeypatch):
    machine("nvcc")
    machine("nvidia-smi", "echo 9.0")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=OFF -DGGML_CUDA_FA=ON -DGGML_VULKAN=on")
    assert toolkits.choose(tmp_path).back_ends == ["vulkan"]


def test_an_archive_that_is_not_the_pinned_one_is_refused(tmp_path):
    (tmp_path / "other.tar.gz").write_bytes(b"other")
    environment = os.environ | {"SHARDWRIGHT_GGML_SOURCE": str(tmp_path / "other.tar.gz")}
    done = subprocess.run([sys.executable, fetch.__file__, tmp_path], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, "its SHA-256 is not" in done.stderr) == (1, "", True)


def test_an_unknown_part_is_refused_with_the_list_of_parts(machine, tmp_path):
    for program in ("c++", "cmake", "ninja"):
        machine(program)
    command = [ROOT / "tools/ggml/build", "archive", tmp_path, "opencl"]
    done = subprocess.run(command, env={"PATH": f"{tmp_path}:{os.defpath}"}, capture_output=True, text=True)
    assert (done.returncode, "cpu, cuda, vulkan, metal and rpc" in done.stderr) == (1, True)
