"""One workload in each form that a user can give it, and under Keras's own mirrored `fit`.

A round is an epoch. The program runs on a thread that waits at the end of each.
"""

import queue
import threading

import dist_train as dt  # isort: skip  (It sets the environment.)
import keras
import runtime_settings
import tensorflow as tf
import workloads

from peers import ours

_ENDLESS = 10**6


def build(workload, form, accumulates=True):
    asked, done = queue.Queue(), queue.Queue()

    def pause(loss):
        done.put(loss)
        asked.get()

    def program():
        try:
            settings = {"accumulation_steps": workload.micro_batches if accumulates else 1}
            _FORMS[form](workload, ours.config(workload, **settings), pause)
        except BaseException as error:
            done.put(error)

    thread = threading.Thread(target=program, daemon=True)

    def train(_):
        asked.put(None) if thread.is_alive() else thread.start()
        if isinstance(answer := done.get(), BaseException):
            raise answer
        return answer

    return train


def _with_runner(task, workload, config, pause):
    config = dt.Config(**vars(config) | {"log_every": workload.updates})
    hook = [lambda _, event: event.kind == "train" and pause(event.metrics["loss"])]
    dt.Runner(task, config, hooks=hook).train()


def task(workload, config, pause):
    _with_runner(lambda: ours.task(workload), workload, config, pause)


def objective(workload, config, pause):
    def make():
        model, loss = workloads.keras_model(workload), workloads.keras_loss(workload)
        own = dt.Objective(
            model, workloads.keras_optimizer(workload), lambda b: loss(b[1], model(b[0]))
        )
        return dt.Task(model=model, objectives=[own], train_data=workload.data())

    _with_runner(make, workload, config, pause)


class _OwnStep(keras.Model):
    def __init__(self, network, loss):
        super().__init__()
        self.network, self.score = network, loss

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.score(data[1], self.network(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.metrics[0].update_state(loss)
        return {"loss": self.metrics[0].result()}


def _compiled(workload, own_step=False):
    model, loss = workloads.keras_model(workload), workloads.keras_loss(workload)
    model = _OwnStep(model, loss) if own_step else model
    model.compile(workloads.keras_optimizer(workload), None if own_step else loss)
    return model


def _arguments(workload, pause, watches=False):
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: pause(logs["loss"]))]
    if watches:
        callbacks.append(keras.callbacks.LambdaCallback(on_train_batch_end=_read_logs))
    return (*workload.data(), workload.batch_size, _ENDLESS, 0, callbacks)


def _read_logs(batch, logs):
    return logs["loss"]


def fit(workload, config, pause, own_step=False, watches=False):
    with dt.scope(config):
        model = _compiled(workload, own_step)
    dt.fit(model, *_arguments(workload, pause, watches), shuffle=False)


def watched_task(workload, config, pause):
    callbacks = _arguments(workload, pause, watches=True)[-1]

    def make():
        return dt.Task(model=_compiled(workload), train_data=workload.data(), callbacks=callbacks)

    dt.Runner(make, config).train()


def mirrored_fit(workload, config, pause):
    with runtime_settings.mirrored().scope():
        model = _compiled(workload)
    model.fit(*_arguments(workload, pause), shuffle=False)


_FORMS = {"Task": task, "Objective": objective, "dt.fit": fit, "mirrored fit": mirrored_fit}
_FORMS["train_step"] = lambda *arguments: fit(*arguments, own_step=True)
_FORMS["watched dt.fit"] = lambda *arguments: fit(*arguments, watches=True)
_FORMS["watched Task"] = watched_task
