"""Makes `python -m dist_train` the same program as `dist-train`."""

from dist_train.cli.main import run

if __name__ == "__main__":
    run()
