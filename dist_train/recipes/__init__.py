"""Ready tasks. Each is the function of its own name in the module of that name."""

from dist_train.task.loading import RECIPES

__all__ = ["RECIPES"]
