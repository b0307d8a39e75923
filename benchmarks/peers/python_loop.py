"""The loop that people write: Python around a `tf.function` for each micro-batch."""

from peers.accumulating import Accumulating, tf


def build(workload, jit=False):
    trainer = Accumulating(workload, jit)
    iterator = iter(trainer.dataset)
    accumulate = tf.function(
        lambda iterator: trainer.strategy.run(trainer.accumulate, next(iterator))
    )
    apply = tf.function(lambda: trainer.strategy.run(trainer.apply))

    def train(updates):
        for _ in range(updates):
            for _ in range(workload.micro_batches):
                accumulate(iterator)
            apply()
        return trainer.take_loss(updates)

    return train
