"""Shortens the retries of TFDS's downloader."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def failing_quickly() -> Iterator[None]:
    """Retries a request for three seconds. Without a network, TFDS would try for minutes."""
    from tensorflow_datasets.core.download import downloader

    usual, downloader.MAX_RETRIES = downloader.MAX_RETRIES, 4
    try:
        yield
    finally:
        downloader.MAX_RETRIES = usual
