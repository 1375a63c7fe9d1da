"""The kernels' guards, in graphs that TensorFlow itself has built."""

import numpy as np
import pytest

import teletensor as tt
from teletensor.errors import InvalidArgumentError
from tests.support.workers import Daemon, run_python

CLIENT = """
import sys, tensorflow as tf
cluster = tf.train.ClusterSpec({"worker": sys.argv[1:]})
tf.config.experimental_connect_to_cluster(cluster, make_master_device_default=False)

def spectrum(n):
    return tf.math.real(tf.raw_ops.RFFT(input=tf.ones(4), fft_length=[n])[0])

def loop(n):
    found = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    for i in tf.range(2):
        found = found.write(i, spectrum(n - 2 * i))
    return found.read(0) + found.read(1)

def pipeline(n):
    numbers = tf.data.Dataset.from_tensors(n).map(spectrum, name="spectra")
    graph = numbers._as_serialized_graph()  # As a strategy does, to copy it to each worker.
    copy = tf.raw_ops.DatasetFromGraph(graph_def=graph)
    return tf.raw_ops.DatasetToSingleElement(
        dataset=copy, output_types=[tf.float32], output_shapes=[[]]
    )[0]

ways = (spectrum, 0), (tf.function(spectrum), 0), (tf.function(loop), 2), (pipeline, 0)
with tf.device("/job:worker/task:0"):
    for way, bad in ways:
        print(float(way(tf.constant(4))))
        try:
            float(way(tf.constant(bad)))
        except tf.errors.InvalidArgumentError as error:
            print("fft_length must be at least 1" in error.message)
"""


@pytest.mark.slow
def test_a_stock_client_is_refused_and_goes_on(tmp_path):
    script = tmp_path / "client.py"  # AutoGraph reads the source.
    script.write_text(CLIENT)
    with Daemon("--tf-listen", "127.0.0.1:0") as daemon:
        assert daemon.address
        done = run_python(f"import runpy; runpy.run_path({str(script)!r})", daemon.tf_address)
        expected = ["4.0", "True", "4.0", "True", "6.0", "True", "4.0", "True"]
        assert done.stdout.split() == expected, done.stderr
        assert "starting another" not in daemon.output()


def test_a_function_from_tensorflow_is_checked_at_each_call(ctx, tf):
    spectrum = tt.from_tf(tf.function(lambda x, n: tf.raw_ops.RFFT(input=x, fft_length=n)))
    assert spectrum(tt.ones(4), np.int32([4])).tolist() == [4, 0, 0]
    with pytest.raises(InvalidArgumentError, match="RFFT: fft_length must be at least 1"):
        spectrum(tt.ones(4), np.int32([0])).numpy()
