"""The processors that kernels are written for, and whether this process can run them."""

import functools
import os
import platform
import re
from dataclasses import dataclass
from pathlib import Path

import jax

# The versions of XLA's foreign function interface whose layout `runtime` has been checked against.
_FFI_VERSIONS = {(0, minor) for minor in range(3, 7)}

LARGEST_IN_LANES = (
    32  # beyond this order, a vector of matrices is far too large for the first cache
)


class Unsupported(Exception):
    """Says why no kernel can do some work."""


@dataclass(frozen=True)
class Target:
    """What shapes a kernel's code. A vector holds `lanes` float32 values."""

    name: str
    triple: str
    processor: str
    features: str
    lanes: int
    registers: int
    threads: int

    @property
    def has_bfloat16(self) -> bool:
        return self.lanes == 16 and "+avx512bf16" in self.features


# name -> architecture, the least processor, the features that it stands for, lanes, registers
_VECTOR_UNITS = {
    "avx512": ("x86_64", "x86-64-v4", "avx512f avx512bw avx512dq avx512vl", 16, 32),
    "avx2": ("x86_64", "x86-64-v3", "avx2 fma", 8, 16),
    "sse": ("x86_64", "x86-64-v2", "sse4.2", 4, 16),
    "neon": ("aarch64", "generic", "", 4, 32),
}
NAMES = tuple(_VECTOR_UNITS)


def portable(name: str, threads: int) -> Target:
    """Any processor with that vector unit, which need not be the host."""
    architecture, processor, _, lanes, registers = _VECTOR_UNITS[name]
    triple = f"{architecture}-unknown-linux-gnu"
    return Target(name, triple, processor, "", lanes, registers, threads)


@functools.cache
def host(name: str | None = None) -> Target:
    """This processor with its widest vector unit, or held to the named one."""
    try:
        import llvmlite.binding as llvm
    except ImportError:
        raise Unsupported('llvmlite is not installed: pip install "jaxops[cpu]"') from None
    if (version := ffi_version()) not in _FFI_VERSIONS:
        raise Unsupported(f"this jaxlib's FFI version, {version}, is unknown")
    if platform.system() not in ("Linux", "Darwin"):
        raise Unsupported(f"there are no kernels for {platform.system()}")
    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    present = [
        unit
        for unit, (architecture, _, needed, _, _) in _VECTOR_UNITS.items()
        if triple.replace("arm64", "aarch64").startswith(architecture)
        and all(features.get(feature) for feature in needed.split())
    ]
    if not present or name not in (None, *present):
        raise Unsupported(f"this processor lacks {name or 'a known vector unit'}")
    name = name or present[0]
    _, least, _, lanes, registers = _VECTOR_UNITS[name]
    processor = (
        (llvm.get_host_cpu_name(), features.flatten()) if name == present[0] else (least, "")
    )
    return Target(name, triple, *processor, lanes, registers, _cores())


def ffi_version() -> tuple[int, ...]:
    header = Path(jax.ffi.include_dir(), "xla", "ffi", "api", "c_api.h")
    text = header.read_text(encoding="utf-8") if header.exists() else ""
    return tuple(map(int, re.findall(r"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", text)))


def _cores() -> int:
    allowed = getattr(os, "sched_getaffinity", None)
    return len(allowed(0)) if allowed else os.cpu_count() or 1
