"""From LLVM's text to object code, with llvmlite, the code generator of numba.

It imports nothing of graphkit, since it also runs as a script: see `jit.py`.
"""

import json
import sys

from llvmlite import binding


def object_code(text: str, triple: str, cpu: str, features: str) -> bytes:
    """One object file for this processor, which exports every function of the text."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(triple).create_target_machine(
        cpu, features, opt=3, reloc="static" if triple.startswith("x86") else "default", jit=True
    )
    module = binding.parse_assembly(text)
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.loop_unrolling = False  # kernels come with both done
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(object_code(*json.load(sys.stdin)))
