"""Keeps logical CPUs that nobody has asked for out of TensorFlow's list of devices.

`MirroredStrategy()` takes every device that is listed. A device that is not listed still works.
"""

import tensorflow as tf
from tensorflow.python.eager import context


class _Listing:
    """Stands in for the context's `list_logical_devices`, which lists only the first `cpus`."""

    def __init__(self, eager_context: context.Context, cpus: int) -> None:
        self.cpus = cpus
        self._context = eager_context
        self._physical = tf.config.list_physical_devices("CPU")[0]
        self._ours = tf.config.get_logical_device_configuration(self._physical)

    def __call__(self, device_type: str | None = None) -> list[tf.config.LogicalDevice]:
        listed = context.Context.list_logical_devices(self._context, device_type)
        if tf.config.get_logical_device_configuration(self._physical) is not self._ours:
            return list(listed)  # The program has divided the CPU in its own way since.
        return [device for device in listed if not self._is_spare(device)]

    def _is_spare(self, device: tf.config.LogicalDevice) -> bool:
        index = tf.DeviceSpec.from_string(device.name).device_index
        return bool(device.device_type == "CPU" and index >= self.cpus)


def hide_all_but(cpus: int) -> None:
    """Makes TensorFlow list only the first `cpus` of the logical CPUs that are configured now."""
    context.context().list_logical_devices = _Listing(context.context(), cpus)


def show_at_least(cpus: int) -> None:
    """Makes TensorFlow list the first `cpus` logical CPUs, if any of them are hidden."""
    if isinstance(listing := context.context().list_logical_devices, _Listing):
        listing.cpus = max(listing.cpus, cpus)
