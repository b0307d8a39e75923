"""dist_train, with its defaults, through `Runner.train`."""

import workloads

import dist_train as dt
from dist_train.runner import Runner


def task(workload, data=None):
    return dt.Task(
        model=workloads.keras_model(workload),
        optimizer=workloads.keras_optimizer(),
        loss=workloads.keras_loss(workload),
        train_data=data or workload.data(),
    )


def config(workload, **settings):
    base = {
        "batch_size": workload.batch_size,
        "accumulation_steps": workload.micro_batches,
        "cpu_devices": workloads.REPLICAS,
        "steps": 10**6,
        "log_every": 10**6,
        "shuffle": False,
        "quiet": True,
    }
    return dt.Config(**base | settings)


def build(workload, **settings):
    runner = Runner(lambda: task(workload), config(workload, **settings))
    return lambda updates: runner.train(updates)[-1]["loss"]
