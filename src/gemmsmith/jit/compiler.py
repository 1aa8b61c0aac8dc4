"""From a generated module to object code or assembly."""

from __future__ import annotations

from functools import cache
from typing import Any

from llvmlite import binding as llvm

from gemmsmith.ir import Machine, Module


def host_triple() -> str:
    return str(llvm.get_process_triple())


def host_features() -> frozenset[str]:
    """What this CPU and its operating system support, by LLVM's names."""
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems
        return frozenset()
    return frozenset(name for name, present in features.items() if present)


def object_code(module: Module) -> bytes:
    return bytes(_target_machine(module.machine).emit_object(_optimised(module)))


def assembly(module: Module) -> str:
    return str(_target_machine(module.machine).emit_assembly(_optimised(module)))


def optimised_ir(module: Module) -> str:
    return str(_optimised(module))


@cache
def _target_machine(machine: Machine) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimised(module: Module) -> Any:
    """Generators vectorise and unroll for themselves, so tidying up is all that is left to do."""
    target = _target_machine(module.machine)
    module.ll.data_layout = str(target.target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(target, llvm.create_pipeline_tuning_options()))
    return parsed
