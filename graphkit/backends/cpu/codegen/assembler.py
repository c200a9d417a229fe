"""From LLVM's text to object code, with llvmlite, the code generator of numba.

It imports nothing of graphkit, since it also runs as a script: see `jit.py`.
"""

import json
import os
import sys

from llvmlite import binding


def object_code(text: str, triple: str, cpu: str, features: str) -> bytes:
    """One object file for this processor, which exports every function of the text."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(triple).create_target_machine(
        cpu, features, reloc="static" if triple.startswith("x86") else "default", jit=True
    )
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # Kernels come with their vectors and loops chosen. LLVM's usual passes would take eight times
    # as long as these few, and make them no faster.
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    builder = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(int(os.environ.get("OPT",2))))
    if os.environ.get("OPT"): passes = builder.getModulePassManager()
    passes.run(module, builder)
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(object_code(*json.load(sys.stdin)))
