"""What the hand-written TensorFlow peers share: per-replica accumulators and one reduce."""

import runtime_settings
import tensorflow as tf
import workloads


class Accumulating:
    def __init__(self, workload, jit):
        self.strategy = runtime_settings.mirrored(workloads.REPLICAS)
        self.workload = workload
        self.jit = jit
        self.loss = workloads.keras_loss(workload, reduction=None)
        with self.strategy.scope():
            self.model = workloads.keras_model(workload)
            self.optimizer = workloads.keras_optimizer(workload)
            self.optimizer.build(self.model.trainable_variables)
            local = {
                "synchronization": tf.VariableSynchronization.ON_READ,
                "aggregation": tf.VariableAggregation.SUM,
            }
            self.sums = [
                tf.Variable(tf.zeros(v.shape), False, **local)
                for v in self.model.trainable_variables
            ]
            self.total = tf.Variable(0.0, False, **local)
        pieces, free = workload.shares(), [None] if workload.is_text else []
        shapes = [(len(x), *(free if x.ndim > 1 and free else x.shape[1:])) for x in pieces[0]]
        spec = tuple(map(tf.TensorSpec, shapes, (x.dtype for x in pieces[0])))
        shares = tf.data.Dataset.from_generator(lambda: iter(pieces), output_signature=spec)
        self.dataset = self.strategy.distribute_datasets_from_function(
            lambda _: shares.cache().repeat(),
            tf.distribute.InputOptions(experimental_fetch_to_device=False),
        )

    def accumulate(self, *share):
        def add(x, y, weights=None):
            with tf.GradientTape() as tape:
                loss = self.loss(y, self.model(x, training=True))
                loss = tf.reduce_mean(loss if weights is None else tf.reduce_sum(loss * weights, 1))
                loss /= self.workload.micro_batches * workloads.REPLICAS
            for total, gradient in zip(
                self.sums, tape.gradient(loss, self.model.trainable_variables), strict=True
            ):
                total.assign_add(tf.convert_to_tensor(gradient))
            self.total.assign_add(loss)

        (tf.function(add, jit_compile=True) if self.jit else add)(*share)

    def apply(self):
        self.optimizer.apply(
            [total.read_value() for total in self.sums], self.model.trainable_variables
        )
        for total in self.sums:
            total.assign(tf.zeros(total.shape))

    def take_loss(self, updates):
        mean = self.total.numpy() / updates
        self.total.assign(0.0)
        return mean
