"""Pages, tables and plots about runs and sweeps."""

from dist_train.report.html import write

__all__ = ["write"]
