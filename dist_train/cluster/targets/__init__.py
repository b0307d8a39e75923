"""The targets by name."""

from dist_train.cluster.launch import Launch
from dist_train.cluster.targets.base import Target
from dist_train.cluster.targets.kubernetes import Kubernetes
from dist_train.cluster.targets.slurm import Slurm
from dist_train.cluster.targets.ssh import Ssh
from dist_train.cluster.targets.tpu import Tpu

_KINDS = {"local": Target, "ssh": Ssh, "slurm": Slurm, "kubernetes": Kubernetes, "tpu": Tpu}


def target_of(launch: Launch) -> Target:
    return _KINDS[launch.settings.on](launch)
