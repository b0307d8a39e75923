"""Runs one of the programs, and writes its weights and histories: main.py NAME FILE.json"""

import json
import sys

import keras
import numpy as np
import with_compile
import with_own_steps

if __name__ == "__main__":
    name, path = sys.argv[1:]
    keras.utils.set_random_seed(3)
    model, histories = (vars(with_compile) | vars(with_own_steps))[name]()
    found = {"weights": model.get_weights()}
    found |= {"histories": [own.history | {"epoch": own.epoch} for own in histories]}
    with open(path, "w") as file:
        json.dump(found, file, default=lambda value: np.asarray(value).tolist())
