"""The targets by name."""

from dist_train.cluster.kubernetes import Kubernetes
from dist_train.cluster.launch import Launch
from dist_train.cluster.slurm import Slurm
from dist_train.cluster.ssh import Ssh
from dist_train.cluster.target import Target
from dist_train.cluster.tpu import Tpu

_KINDS = {"local": Target, "ssh": Ssh, "slurm": Slurm, "kubernetes": Kubernetes, "tpu": Tpu}


def target_of(launch: Launch) -> Target:
    return _KINDS[launch.settings.on](launch)
