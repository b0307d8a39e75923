"""Compiles StableHLO with the real compiler of a TPU or GPU that is not there.

This is a script for the compiler's own environment, which has JAX but neither TensorFlow nor
dist_train. It uses private parts of JAX, so check/compiler.py pins the version. Its arguments are
a platform and a topology. It reads one request per line, and answers each with a line of JSON.
"""

import json
import re
import sys
from collections.abc import Sequence
from typing import Any

# The H100 SXM5 80 GB, in the terms of XLA's GpuTargetConfigProto.
_H100 = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84978434048,
    "memory_bandwidth": 3352320000000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 2**16,
    "registers_per_core_limit": 2**16,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}


def load(text: str, devices: Sequence[Any]) -> Any:
    """Compiles a program with one replica on each device."""
    from jax._src import compiler
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.lib.mlir import ir

    # StableHLO lacks TensorFlow's `mhlo.copy`. A cast to the same type does as much.
    text = re.sub(r"mhlo\.copy (%[\w#]+)(?: \{[^}]*\})? :", r"stablehlo.convert \1 :", text)
    assignment = [[device.id] for device in devices]
    options = compiler.get_compile_options(len(devices), 1, assignment)
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        return compiler.backend_compile_and_load(
            devices[0].client, module, xla_client.DeviceList(tuple(devices)), options, []
        )


def absent_devices(platform: str, topology: str) -> Sequence[Any]:
    from jax.experimental import topologies

    if platform == "tpu":
        return list(topologies.get_topology_desc(topology, "tpu").devices)
    card = " ".join(f"{name}: {value}" for name, value in _H100.items())
    config = (
        f'gpu_device_info {{ {card} }} platform_name: "CUDA" '
        'dnn_version_info { major: 9 minor: 10 } device_description_str: "NVIDIA H100 80GB HBM3"'
    )
    found = topologies.get_topology_desc(topology, "cuda", target_config=config, topology="1x1x1")
    return list(found.devices)


def needed_bytes(executable: Any) -> int:
    memory = executable.get_compiled_memory_stats()
    parts = ("argument", "output", "temp", "generated_code")
    needed = sum(getattr(memory, f"{part}_size_in_bytes") for part in parts)
    return int(needed - memory.alias_size_in_bytes)


def main() -> None:
    devices = absent_devices(*sys.argv[1:])
    for request in map(json.loads, sys.stdin):
        try:
            executable = load(request["text"], devices[: request["replicas"]])
            answer: dict[str, int | str] = {"bytes": needed_bytes(executable)}
        except Exception as error:  # The compiler's verdict is the answer, whatever its type.
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
