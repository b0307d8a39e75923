"""What importing the package loads."""

from processes import run


def test_the_command_line_the_cluster_and_storage_load_no_tensorflow():
    modules = "dist_train.cli.main, dist_train.cluster.pod, dist_train.storage.checkpoint"
    code = f"import sys, {modules}; print('tensorflow' in sys.modules)"
    assert run(program=["-c", code]) == "False\n"
