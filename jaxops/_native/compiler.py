"""From LLVM's text to machine code that XLA can call."""

import ctypes
import functools
import hashlib
import re
import threading
from typing import Any

import jax

from jaxops._native.target import Target

# The code comes vectorised and unrolled, so it needs little. LLVM's own pipelines take longer, and
# in LLVM 22 one of their passes, vector-combine, aborts the process on some of these kernels.
_PASSES = (
    "always_inliner",
    "sroa",
    "instruction_combine",
    "simplify_cfg",
    "loop_rotate",
    "instruction_combine",
    "simplify_cfg",
    "aggressive_dce",
)

_lock = threading.Lock()
_loaded: set[str] = set()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


def _machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(target.processor, target.features, opt=2, jit=True)


@functools.cache
def _engine() -> Any:
    """It owns the machine code, so it must outlive every executable."""
    llvm = _llvm()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)


def translate(text: str, target: Target, *, assembly: bool = False) -> Any:
    """An object file's bytes, or the assembly as text."""
    llvm, machine = _llvm(), _machine(target)
    header = f'target triple = "{target.triple}"\ntarget datalayout = "{machine.target_data}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + text, context) as module:
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        with (
            llvm.create_pass_builder(machine, options) as builder,
            llvm.ModulePassManager() as passes,
        ):
            for name in _PASSES:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def load(label: str, text: str, target: Target) -> str:
    """Registers the handler with XLA, and gives its name.

    JAX's compilation cache knows a kernel only by its name, which therefore hashes all of it.
    """
    name = f"jaxops_{label}_{hashlib.sha256(f'{target}{text}'.encode()).hexdigest()[:24]}"
    with _lock:
        if name not in _loaded:
            named = re.sub(r"@(handler|run)\(", rf"@{name}_\1(", text)
            _engine().add_object_file(_llvm().ObjectFileRef.from_data(translate(named, target)))
            _engine().finalize_object()
            handler = jax.ffi.pycapsule(ctypes.c_void_p(address(name, "handler")))
            jax.ffi.register_ffi_target(name, handler, platform="cpu")
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
            _loaded.add(name)
    return name


def address(name: str, function: str) -> int:
    return _engine().get_function_address(f"{name}_{function}")
