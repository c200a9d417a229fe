"""From LLVM's text to object code, with llvmlite, the code generator of numba.

It imports nothing of graphkit, since it also runs as a script: see `jit.py`.
"""

import json
import sys
from pathlib import Path

from llvmlite import binding


def object_code(text: str, triple: str, cpu: str, features: str, *libraries: str) -> bytes:
    """An object file for a processor, or PTX for a GPU, with each function that the text exports.

    The text may call the functions of `libraries`: more text, or the paths of bitcode files.
    """
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    binding.initialize_native_asmparser()
    machine = binding.Target.from_triple(triple).create_target_machine(
        cpu,
        features,
        opt=3,
        reloc="static" if triple.startswith("x86") else "default",
        codemodel="default" if (is_ptx := triple.startswith("nvptx")) else "jitdefault",
        jit=not is_ptx,
    )

    def parsed(source: str) -> binding.ModuleRef:
        if source.endswith(".bc"):
            found = binding.parse_bitcode(Path(source).read_bytes())
        else:
            found = binding.parse_assembly(source)
        found.triple, found.data_layout = triple, str(machine.target_data)
        return found

    module = parsed(text)
    own = {x.name for x in module.functions if not x.is_declaration}
    for library in libraries:
        if any(x.is_declaration and not x.name.startswith("llvm.") for x in module.functions):
            module.link_in(parsed(library))
    for function in module.functions:
        if function.name not in own and not function.is_declaration:
            function.linkage = "internal"
    module.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.loop_unrolling = False  # kernels come with both done
    builder = binding.create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)
    return machine.emit_assembly(module).encode() if is_ptx else machine.emit_object(module)


if __name__ == "__main__":
    sys.stdout.buffer.write(object_code(*json.load(sys.stdin)))
