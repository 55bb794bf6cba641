"""From a traced module to code, through LLVM and the caches."""

import hashlib
import os
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import llvmlite
from llvmlite import binding as llvm, ir

from ..memory import uninterrupted
from . import cache as disk
from .counting import COMPILATIONS, counters

T = TypeVar("T")

# How many kernels this process has "compiled", and how many it has "fetched" from disk.
counts: Counter[str] = Counter()

_lock = threading.RLock()
_built: dict[Hashable, Any] = {}


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


# A fork waits for a compilation to end, or the child would inherit LLVM half way through it.
os.register_at_fork(
    before=lambda: _lock.acquire(),
    after_in_parent=lambda: _lock.release(),
    after_in_child=_new_lock,
)


def once(key: Hashable, build: Callable[[], T]) -> T:
    """Call `build` once for each key, and cache its result. Only one thread builds at a time."""
    result: T | None = _built.get(key)
    if result is None:
        # llvmlite's own locks and objects do not survive a KeyboardInterrupt.
        with _lock, uninterrupted():
            result = _built.get(key)
            if result is None:
                result = _built[key] = build()
    return result


class Machine(NamedTuple):
    """What LLVM compiles for."""

    triple: str
    cpu: str
    features: str = ""

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    def llvm(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        options = {} if self.is_gpu else {"jit": True, "reloc": "default"}
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, **options)

    def module(self) -> Any:
        module = ir.Module(context=ir.Context())
        module.triple, module.data_layout = self.triple, str(_target_machine(self).target_data)
        return module


@cache
def _target_machine(machine: Machine) -> Any:
    return machine.llvm()


# Kernels spell out their own vectors and unrolling, so LLVM need not spend time on either.
_TUNING = {
    "speed_level": 1,
    "loop_unrolling": False,
    "loop_vectorization": False,
    "loop_interleaving": False,
    "slp_vectorization": False,
}


def translate(module: Any, entry: Any, machine: Machine) -> tuple[str, bytes]:
    """The name that `entry` gets, and the module as an object file or as PTX."""
    text = str(module)
    # The key is the traced code itself, so no change to a kernel can leave a stale entry.
    facts = (text, machine, _TUNING, llvmlite.__version__, llvm.llvm_version_info)
    key = hashlib.sha256(repr(facts).encode()).hexdigest()
    name = f"{entry.name}_{key[:16]}"
    code = disk.fetch(key)
    counts["compiled" if code is None else "fetched"] += 1
    if code is None:
        counters[COMPILATIONS] += 1
        code = _compile(text, entry.name, name, machine)
        disk.keep(key, code)
    return name, code


def _compile(text: str, entry: str, name: str, machine: Machine) -> bytes:
    target = _target_machine(machine)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        module.get_function(entry).name = name
        with llvm.create_pipeline_tuning_options() as options:
            for option, value in _TUNING.items():
                setattr(options, option, value)
            with llvm.create_pass_builder(target, options) as passes:
                passes.getModulePassManager().run(module, passes)
        if machine.is_gpu:
            return str(target.emit_assembly(module)).encode()
        return bytes(target.emit_object(module))
