"""Which llama.cpp this is, and what it runs on."""

import ctypes
import os
import platform
from dataclasses import dataclass

import llama_cpp

from pytest_quantcheck.common.files import digest
from pytest_quantcheck.engine.native import ggml

_GPU_KINDS = (1, 2)  # Dedicated and integrated, in ggml_backend_dev_type.
_SAME_AS = {"amd64": "x86_64", "aarch64": "arm64", "mtl": "metal"}
# Variables with these prefixes switch kernels or devices; those below them do not.
_VARIABLE_PREFIXES = ("GGML_", "LLAMA_")
_HARMLESS_VARIABLES = ("GGML_NO_BACKTRACE", "LLAMA_ARG_", "LLAMA_CACHE", "LLAMA_API_KEY")


@dataclass(frozen=True)
class Build:
    commit: str
    binding: str
    architecture: str
    gpu: str | None
    gpu_memory: int
    blas: bool
    key: str  # Differs whenever the same model and options could give other logits.

    def backend(self, gpu_layers: int) -> str:
        """Coarse on purpose: results recorded on one machine hold on others of its kind."""
        if self.gpu and gpu_layers:
            return f"{self.gpu}-{self.architecture}"
        return f"cpu-{self.architecture}{'-blas' if self.blas else ''}"


def describe_build() -> Build:
    devices = [ggml("ggml_backend_dev_get")(i) for i in range(ggml("ggml_backend_dev_count")())]
    gpus = [device for device in devices if ggml("ggml_backend_dev_type")(device) in _GPU_KINDS]
    commit = ggml("ggml_commit")().decode().removesuffix("-dirty")
    variables = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_VARIABLE_PREFIXES) and not name.startswith(_HARMLESS_VARIABLES)
    }
    return Build(
        commit=commit,
        binding=llama_cpp.__version__,
        architecture=_usual_name(platform.machine()),
        gpu=_family(gpus[0]) if gpus else None,
        gpu_memory=sum(map(_free_memory, gpus)),
        blas="blas" in map(_family, devices),
        key=digest(
            commit,
            llama_cpp.__version__,
            llama_cpp.llama_print_system_info().decode(),
            [_family(device) for device in devices],
            [ggml("ggml_backend_dev_description")(gpu).decode() for gpu in gpus],
            variables,
        ),
    )


def _usual_name(name: str) -> str:
    return _SAME_AS.get(name.lower(), name.lower())


def _family(device: int) -> str:
    registry = ggml("ggml_backend_dev_backend_reg")(device)
    return _usual_name(ggml("ggml_backend_reg_name")(registry).decode())


def _free_memory(device: int) -> int:
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    ggml("ggml_backend_dev_memory")(device, ctypes.byref(free), ctypes.byref(total))
    return free.value
