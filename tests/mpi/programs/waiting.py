"""Takes TensorFlow's steps as on a GPU, each followed by a wait for the device, where ranks have two devices each."""

from dataclasses import replace

import numpy as np

import dlio
from dlio.cluster import connect
from dlio.compute.selection import open_executor
from dlio.compute.tensorflow import tf
from dlio.phases.train.real_step import executor_options

(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
cluster = connect()
keys = {"train.compute": "model", "model.name": "sensor_net", "framework": "tensorflow", "reader.batch_size": 2}
setup = executor_options(dlio.load_workload(None, keys), cluster)
backend = open_executor(setup)
staged = backend.stage(np.ones((2, np.prod(backend.input_shape)), np.uint8))
backend._setup = replace(setup, device="cuda:0")
losses = cluster.gather(backend.train(staged))
backend.infer(staged)
cluster.sync()
if cluster.rank == 0:
    print(len(tf.config.list_logical_devices()), np.isfinite(losses).all())
