"""What each kind of device needs from the compiled loop. No other module tests the kind."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DevicePolicy:
    """How to build the loop for one kind of device.

    Attributes:
        name: TensorFlow's device type.
        is_host: The device is the CPU that runs Python. Input needs no copy, and the rewrites
            in update/cpu pay.
        runs_ahead: The host only queues work for the device, so reading a result stalls both.
            The loop then takes its decisions from the input alone, and discards a bad update
            with a select instead of a branch.
        static_shapes: The strategy compiles every step whole, for fixed shapes. Gradients are
            then always dense, and strings cannot be input.
        pack_megabytes: The default size of a reduce buffer.
        matmul_dtype: The coarsest precision in which float32 matrices may be multiplied.
    """

    name: str
    is_host: bool = False
    runs_ahead: bool = False
    static_shapes: bool = False
    pack_megabytes: float = 1.0
    matmul_dtype: str = "float32"


CPU = DevicePolicy("CPU", is_host=True)
GPU = DevicePolicy("GPU", runs_ahead=True, pack_megabytes=25.0, matmul_dtype="float16")
TPU = DevicePolicy("TPU", static_shapes=True, matmul_dtype="bfloat16")


def policy_for(device_type: str) -> DevicePolicy:
    """Returns a device type's policy. A plugin's device is driven like a GPU."""
    return {"CPU": CPU, "TPU": TPU}.get(device_type, dataclasses.replace(GPU, name=device_type))
