"""A run that skips a share of its updates says what share."""

import keras
import numpy as np
from helpers import config, scalar_task, trained, w

import dist_train as dt

EVERY_THIRD_IS_BAD = [1, 1, np.nan] * 4


def test_the_share_is_counted_over_all_starts_and_stays_in_the_status(tmp_path, capsys, cli):
    task, settings = scalar_task(EVERY_THIRD_IS_BAD), config(1, batch_size=1, workdir=tmp_path)
    dt.Runner(task, settings).train(steps=7)
    assert "in steps 1 to 7, 2 of 7 updates (28.6%) were not finite" in capsys.readouterr().err
    assert w(trained(task, settings)) == -8
    share = "4 of 12 updates (33.3%) were not finite, and were skipped"
    assert f"warning: in the whole run, {share}" in capsys.readouterr().err
    assert share in cli("status", f"--workdir={tmp_path}")


def test_a_loss_scale_does_not_hide_skips_beyond_its_own(capsys):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(1.0), initial_scale=8.0)

    task = scalar_task(EVERY_THIRD_IS_BAD, optimizer=scaled)
    trained(task, config(1, batch_size=1, steps=9))  # The scale falls from 8 to 1.
    assert "in the whole run" not in capsys.readouterr().err
    trained(task, config(1, batch_size=1))
    assert "4 of 12 updates (33.3%) were not finite" in capsys.readouterr().err
