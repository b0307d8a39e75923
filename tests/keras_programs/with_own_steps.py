"""Programs with a `train_step` of their own. None of them knows of dist_train.

What would be random in a real one comes with the data, so that two runs can be compared.
"""

import keras
import tensorflow as tf
from keras import layers, ops
from made_up import PLAIN, classes, normal, sentences


def network(*sizes):
    hidden = [layers.Dense(size, "tanh") for size in sizes[1:-1]]
    return keras.Sequential([keras.Input(sizes[:1]), *hidden, layers.Dense(sizes[-1])])


def descend(optimizer, tape, loss, model):
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))


def own_step_with_compiled_parts():
    class Tagger(keras.Sequential):
        @tf.function
        def train_step(self, data):
            x, y, weights = data
            with tf.GradientTape() as tape:
                guess = self(x, training=True)
                loss = self.compute_loss(y=y, y_pred=guess, sample_weight=weights)
            descend(self.optimizer, tape, loss, self)
            for metric in self.metrics:
                if metric.name == "loss":
                    metric.update_state(loss)
                else:
                    metric.update_state(y, guess, sample_weight=weights)
            return {metric.name: metric.result() for metric in self.metrics}

    embed = layers.Embedding(12, 3, mask_zero=True)
    head = layers.Dense(3, "softmax", kernel_regularizer="l2")
    model = Tagger([keras.Input((6,), dtype="int64"), embed, head])
    model.compile(keras.optimizers.SGD(0.5), "sparse_categorical_crossentropy", metrics=["acc"])
    x, y = sentences(), classes(3, 6)
    return model, [model.fit(x, y, sample_weight=abs(normal(6)), validation_data=(x, y), **PLAIN)]


def variational_autoencoder():
    class VAE(keras.Model):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = network(4, 3, 4), network(2, 3, 4)
            self.total, self.kl = keras.metrics.Mean(name="total"), keras.metrics.Mean(name="kl")

        @property
        def metrics(self):
            return [self.total, self.kl]

        def measure(self, data):
            mean, log_variance = ops.split(self.encoder(data["x"]), 2, axis=1)
            guess = self.decoder(mean + ops.exp(log_variance / 2) * data["noise"])
            kl = ops.mean(ops.sum(mean**2 + ops.exp(log_variance) - log_variance - 1, axis=1)) / 2
            loss = ops.mean(ops.sum((guess - data["x"]) ** 2, axis=1)) + kl
            self.total.update_state(loss)
            self.kl.update_state(kl)
            return loss

        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.measure(data)
            descend(self.optimizer, tape, loss, self)
            return {"loss": self.total.result(), "kl_loss": self.kl.result()}

        def test_step(self, data):
            return {"last_batch": self.measure(data), "loss": self.total.result()}

    model = VAE()
    model.compile(keras.optimizers.Adam(0.02))
    data = {"x": normal(4), "noise": normal(2, seed=1)}
    return model, [model.fit(data, validation_data=(data,), **PLAIN)]


class Adversaries(keras.Model):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = network(2, 4, 3), network(3, 4, 1)

    def compile(self):
        super().compile()
        self.for_critic = keras.optimizers.Adam(0.05, beta_1=0.5)
        self.for_generator = keras.optimizers.SGD(0.3, momentum=0.5)
        self.bce = keras.losses.BinaryCrossentropy(from_logits=True)

    def fooled(self, verdict):
        return self.bce(ops.ones_like(verdict), verdict)

    def caught(self, verdict):
        return self.bce(ops.zeros_like(verdict), verdict)


def trained(model):
    model.compile()
    return model, [model.fit({"real": normal(3), "noise": normal(2, seed=1)}, **PLAIN)]


def gan():
    class GAN(Adversaries):
        def __init__(self):
            super().__init__()
            self.d_loss = keras.metrics.Mean(name="d_loss")
            self.g_loss = keras.metrics.Mean(name="g_loss")

        @property
        def metrics(self):
            return [self.d_loss, self.g_loss]

        def train_step(self, data):
            fake = self.generator(data["noise"])
            with tf.GradientTape() as tape:
                d_loss = self.fooled(self.critic(data["real"])) + self.caught(self.critic(fake))
            descend(self.for_critic, tape, d_loss, self.critic)
            with tf.GradientTape() as tape:
                g_loss = self.fooled(self.critic(self.generator(data["noise"])))
            descend(self.for_generator, tape, g_loss, self.generator)
            self.d_loss.update_state(d_loss)
            self.g_loss.update_state(g_loss)
            return {"d_loss": self.d_loss.result(), "g_loss": self.g_loss.result()}

    return trained(GAN())


def gan_from_one_pass():
    """Both gradients come from the weights as they were before either update."""

    class GAN(Adversaries):
        def train_step(self, data):
            with tf.GradientTape(persistent=True) as tape:
                verdict = self.critic(self.generator(data["noise"]))
                g_loss = self.fooled(verdict)
                d_loss = self.fooled(self.critic(data["real"])) + self.caught(verdict)
            descend(self.for_critic, tape, d_loss, self.critic)
            descend(self.for_generator, tape, g_loss, self.generator)
            return {"d_loss": d_loss, "g_loss": g_loss}

    return trained(GAN())


def wasserstein_gan():
    class WGAN(Adversaries):
        def train_step(self, data):
            for share in (0.3, 0.6):
                with tf.GradientTape() as tape:
                    fake = self.generator(data["noise"])
                    between = share * fake + (1 - share) * data["real"]
                    with tf.GradientTape() as inner:
                        inner.watch(between)
                        verdict = self.critic(between)
                    slope = ops.norm(inner.gradient(verdict, between), axis=1)
                    d_loss = ops.mean(self.critic(fake) - self.critic(data["real"]))
                    d_loss += ops.mean((slope - 1) ** 2)
                weights = self.critic.trainable_weights[:-1]  # The last bias has no gradient.
                self.for_critic.apply(tape.gradient(d_loss, weights), weights)
                for weight in weights:
                    weight.assign(ops.clip(weight, -0.7, 0.7))
            with tf.GradientTape() as tape:
                g_loss = -ops.mean(self.critic(self.generator(data["noise"])))
            descend(self.for_generator, tape, g_loss, self.generator)
            return {"d_loss": d_loss, "g_loss": g_loss}

    return trained(WGAN())


def self_supervision_with_an_averaged_network():
    class BYOL(keras.Model):
        def __init__(self):
            super().__init__()
            self.online, self.target, self.predictor = network(4, 3), network(4, 3), network(3, 3)
            self.target.trainable = False

        def train_step(self, views):
            goal = self.target(views["second"])
            with tf.GradientTape() as tape:
                guess = self.predictor(self.online(views["first"]))
                loss = ops.mean(keras.losses.cosine_similarity(goal, guess))
            descend(self.optimizer, tape, loss, self)
            keep = 1 - 1 / ops.cast(self.optimizer.iterations + 1, "float32")
            for slow, fast in zip(self.target.weights, self.online.weights, strict=True):
                slow.assign(keep * slow + (1 - keep) * fast)
            self.metrics[0].update_state(loss)
            return {"loss": self.metrics[0].result()}

    model = BYOL()
    model.compile(keras.optimizers.SGD(0.5))
    return model, [model.fit({"first": normal(4), "second": normal(4, seed=1)}, **PLAIN)]


def adversarial_training():
    """The step finds a worse input by a gradient, and then is Keras's own."""

    class Hardened(keras.Sequential):
        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = self.compute_loss(y=y, y_pred=self(x))
            return super().train_step((x + 0.1 * ops.sign(tape.gradient(loss, x)), y))

    model = Hardened([keras.Input((4,)), layers.Dense(3, "softmax")])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.5))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model, [model.fit(normal(4), classes(3), **PLAIN)]


def q_learning():
    """The targets come from the same network outside the tape, so they have no gradient."""

    class Learner(keras.Sequential):
        def train_step(self, data):
            (state, following), reward = data
            goal = reward + 0.9 * ops.max(self(following), axis=1)
            with tf.GradientTape() as tape:
                errors = (self(state)[:, 0] - goal) ** 2
            descend(self.optimizer, tape, errors, self)
            return {"error": ops.mean(errors)}

    model = Learner([keras.Input((3,)), layers.Dense(2)])
    model.compile(keras.optimizers.SGD(0.01))
    return model, [model.fit([normal(3), normal(3, seed=1)], normal(seed=2), **PLAIN)]
