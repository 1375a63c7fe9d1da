"""Compiles the simulated GPU for the TensorFlow that this Python imports.

    python tests/gpu/build_simulator.py DIR/site-packages

A worker that has that folder on its PYTHONPATH then has a GPU.
"""

import subprocess
import sys
from pathlib import Path

import tensorflow as tf

if __name__ == "__main__":
    folder = Path(sys.argv[1], "tensorflow-plugins")
    folder.mkdir(parents=True, exist_ok=True)
    sources = sorted(Path(__file__).with_name("simulator").glob("*.cc"))
    command = ["c++", "-shared", "-fPIC", "-w", "-DNDEBUG", *sources]
    command += ["-o", folder / "libsimulated_gpu.so"]
    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    sys.exit(subprocess.run([*command, *flags]).returncode)
