import os
import subprocess
import sys

import jax
import pytest

from jepa_readability import InputError
from jepa_readability.runtime import devices


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def make(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(devices, "_ROOT", tmp_path)

    return make


@pytest.mark.parametrize(
    ("files", "extra"), [({"dev/nvidia0": ""}, "[cuda]"), ({"dev/kfd": ""}, "ROCm"), ({}, None)]
)
def test_an_idle_accelerator_gets_a_warning(machine, caplog, warned, files, extra):
    machine(files)
    with caplog.at_level("INFO", "jepa_readability"):
        devices.announce("float32")
    assert caplog.messages[-1] == "Device: 4 × cpu. Plan: float32."
    assert [extra in line for line in warned] == [True] * bool(extra)


@pytest.mark.parametrize(
    ("plugin", "cudnns", "warns"), [(12, [12], False), (12, [12, 13], True), (13, [12, 13], False)]
)
def test_a_plugin_under_a_newer_cudnn_gets_a_warning(
    machine, tmp_path, monkeypatch, capsys, plugin, cudnns, warns
):
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    names = [f"jax_cuda{plugin}_plugin", *(f"nvidia_cudnn_cu{cuda}" for cuda in cudnns)]
    machine({"dev/nvidia0": ""} | {f"{name}-9.dist-info/METADATA": "Version: 9" for name in names})
    devices.announce("")
    assert ("[cuda13]" in capsys.readouterr().err) == warns


def test_a_host_of_a_slice_is_stopped_before_it_would_hang(machine, tmp_path, monkeypatch):
    machine({"libtpu.py": ""})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TPU_WORKER_HOSTNAMES", "first,second")
    monkeypatch.setenv("TPU_PROCESS_BOUNDS", "1,1,1")
    with pytest.raises(InputError, match=r"`hosts='auto'`.*TPU_CHIPS_PER_PROCESS_BOUNDS"):
        devices.set_up()
    monkeypatch.setenv("TPU_CHIPS_PER_PROCESS_BOUNDS", "2,2,1")
    devices.set_up()


@pytest.mark.slow
def test_determinism_reaches_every_program():
    code = """
import jax.extend
from jepa_readability.study.sweep import make_sweep
make_sweep(config={"plan": {"deterministic": %s}})
print(jax.extend.backend.get_compile_options(1, 1).SerializeAsString().hex())
"""
    flags = "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0"
    flags += " --xla_gpu_enable_triton_gemm=false"

    def options(asked, flags=""):
        environment = os.environ | {"XLA_FLAGS": flags}
        return subprocess.check_output([sys.executable, "-c", code % asked], env=environment)

    assert options(False) != options(True) == options(False, flags)


def test_determinism_is_refused_once_a_gpu_has_started(monkeypatch):
    jax.devices()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with pytest.raises(InputError, match="before JAX starts"):
        devices.make_deterministic()


def compile_in_a_new_process(cache):
    code = "from jepa_readability.runtime import devices; devices.set_up(); import jax;"
    code += "print(jax.jit(lambda x: x + 1)(1))"
    settings = {"JAX_COMPILATION_CACHE_DIR": str(cache)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.stdout == "2\n"
    return done.stderr


def test_an_unwritable_cache_is_turned_off(tmp_path):
    (tmp_path / "file").touch()
    (line,) = compile_in_a_new_process(tmp_path / "file" / "cache").splitlines()
    assert "won't be kept" in line
