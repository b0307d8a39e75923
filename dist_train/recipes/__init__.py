"""Ready tasks. Each is the function of its own name in the module of that name."""

RECIPES = (
    "autoencoder",
    "digits",
    "fashion_mnist",
    "gan",
    "language_model",
    "low_rank",
    "microbatch",
)
