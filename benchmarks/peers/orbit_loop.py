"""Orbit's compiled loop, with the micro-batches unrolled in its step."""

from peers.accumulating import Accumulating, tf  # isort: skip  (It sets the environment.)
import orbit


def build(workload, jit=False):
    trainer = Accumulating(workload, jit)

    class Trainer(orbit.StandardTrainer):
        def train_step(self, iterator):
            for _ in range(workload.micro_batches):
                trainer.strategy.run(trainer.accumulate, next(iterator))
            trainer.strategy.run(trainer.apply)

    loop = Trainer(trainer.dataset)

    def train(updates):
        loop.train(tf.constant(updates))
        return trainer.take_loss(updates)

    return train
