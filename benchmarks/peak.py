"""This machine's matrix-multiply speed, in operations per second, on NumPy's fastest kernel."""

import os
import timeit

os.environ.pop("OPENBLAS_CORETYPE", None)  # It holds OpenBLAS to an older instruction set.
import numpy as np

if __name__ == "__main__":
    matrix = np.random.default_rng(0).standard_normal((2048, 2048), "float32")
    print(2 * len(matrix) ** 3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=5)))
