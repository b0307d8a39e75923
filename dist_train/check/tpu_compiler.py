"""Compiles StableHLO with the real TPU compiler, for a chip that is not there.

This is a script for the compiler's own environment, which has JAX and libtpu but neither
TensorFlow nor dist_train. It takes a topology's name, reads one program's path per line, and
answers each with a line of JSON.
"""

import json
import re
import sys
from typing import Any


def portable(program: str) -> str:
    """Replaces TensorFlow's `mhlo.copy`, which StableHLO lacks, with a cast that does nothing."""
    return re.sub(r"mhlo\.copy (%[\w#]+)(?: \{[^}]*\})? :", r"stablehlo.convert \1 :", program)


def compile_for(device: Any, program: str) -> dict[str, Any]:
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir

    options = compiler.get_compile_options(num_replicas=1, num_partitions=1)
    with mlir.make_ir_context():
        module = ir.Module.parse(portable(program))
        executable = compiler.backend_compile_and_load(
            device.client, module, xla_client.DeviceList((device,)), options, []
        )
    memory = executable.get_compiled_memory_stats()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return {"bytes": held + memory.temp_size_in_bytes + memory.generated_code_size_in_bytes}


def main() -> None:
    from jax.experimental import topologies

    device = topologies.get_topology_desc(sys.argv[1], "tpu").devices[0]
    for line in sys.stdin:
        with open(line.rstrip("\n"), encoding="utf-8") as file:
            program = file.read()
        try:
            answer = compile_for(device, program)
        except Exception as error:  # The compiler's verdict is the answer, whatever its type.
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
