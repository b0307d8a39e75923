"""Fake GPUs and TPUs. TensorFlow's real strategies, placer and partitioner run on them."""

import os
import pathlib
import subprocess
import tempfile

import tensorflow as tf
from tensorflow.python.framework import load_library


def build(kind, folder):
    """Compiles the plugin for one device type, and returns its path."""
    include = pathlib.Path(tf.sysconfig.get_include())
    header = include / "tensorflow/c/experimental/stream_executor/stream_executor.h"
    newer = ["-DHAS_STREAM_OPTIONS"] * ("create_stream_with_options" in header.read_text())
    source, library = pathlib.Path(__file__).with_name("fake_device.c"), f"{folder}/lib{kind}.so"
    flags = ["-shared", "-fPIC", f"-I{include}", f'-DKIND="{kind}"', *newer]
    subprocess.run(["cc", *flags, source, "-ldl", "-o", library], check=True)
    return library


def load(kind, count):
    """Adds `count` devices to this process. TensorFlow's runtime must not have started."""
    os.environ[f"FAKE_{kind}S"] = str(count)
    with tempfile.TemporaryDirectory() as folder:
        for each in [kind, "TPU_SYSTEM"] if kind == "TPU" else [kind]:
            load_library.load_pluggable_device_library(build(each, folder))
