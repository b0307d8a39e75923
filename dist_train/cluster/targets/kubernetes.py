"""Workers as the pods of an Indexed Job, which find each other through a headless Service."""

import base64
import json
import subprocess
import uuid
from typing import Any

import yaml

from dist_train import errors
from dist_train.cluster import process
from dist_train.cluster.bundle import Bundle
from dist_train.cluster.targets.base import Target, Unreachable
from dist_train.errors import UsageError
from dist_train.host import console
from dist_train.storage import files

PORT = 2222
_CONFIG_MAP_BYTES = 1_000_000
# Server-side, since a client-side apply copies the bundle into an annotation of 256 kB at most.
_APPLY = ("apply", "--server-side", "--filename=-")
_LAUNCH_MOUNT = "/etc/dist-train"
# Nothing that the user wrote is in here, so neither the shell nor Kubernetes can expand it.
_START = (
    'cd "$(mktemp -d)" && tar -xzmf "$DIST_TRAIN_LAUNCH/bundle.tar.gz" && '
    'cp "$DIST_TRAIN_LAUNCH/launch.json" . && exec "$0" bootstrap.py dist_train.cluster.pod "$PWD"'
)


class Kubernetes(Target):
    def check(self) -> None:
        self.settings.require("image")
        workdir, mount = self.launch.workdir, self.settings.mount.rstrip("/")
        if not files.is_remote(workdir) and not (
            self.settings.volume and workdir.startswith(mount + "/")
        ):
            raise UsageError(
                f"The workdir {workdir} would vanish with its pod. Give --volume and a workdir "
                f"under {mount}, or a gs:// workdir."
            )

    def plan(self) -> str:
        return f"# {' '.join(self._kubectl(*_APPLY))}\n{self._manifests()}"

    def submit(self) -> int:
        manifests = self._manifests()
        self._delete()  # A Job cannot be changed, so an earlier one that has ended makes way.
        done = process.call(self._kubectl(*_APPLY), manifests.encode())
        if done.returncode:
            raise UsageError(f"Kubernetes refused the job: {done.stderr}")
        console.say(f"Created the Kubernetes job {self.launch.name}.")
        return errors.DONE

    def is_active(self) -> bool:
        job = self._job()
        return job is not None and _outcome(job) is None

    def status(self) -> str:
        job = self._job()
        if job is None:
            return f"job {self.launch.name} is gone"
        counts = ", ".join(
            f"{job['status'].get(key, 0)} {key}" for key in ("active", "succeeded", "failed")
        )
        return f"job {self.launch.name} is {_outcome(job) or 'running'} (pods: {counts})"

    def logs(self, worker: int | None, follow: bool) -> None:
        selector = f"app.kubernetes.io/instance={self.launch.name}"
        selector += "" if worker is None else f",batch.kubernetes.io/job-completion-index={worker}"
        flags = ["--prefix", "--tail=-1", f"--max-log-requests={max(5, 2 * self.launch.workers)}"]
        self._job()
        if subprocess.call(
            self._kubectl("logs", f"--selector={selector}", *flags, *["--follow"] * follow)
        ):
            raise Unreachable("kubectl could not read the logs.")

    def stop(self) -> None:
        self._delete()

    def _delete(self) -> None:
        # Pods get SIGTERM and their grace period, and this returns when they have gone.
        selector = "--selector=" + ",".join(map("=".join, self._labels().items()))
        done = process.call(
            self._kubectl("delete", "job,service,configmap", selector, "--cascade=foreground")
        )
        if done.returncode:
            raise Unreachable(f"kubectl could not delete the job: {done.stderr}")

    def _job(self) -> dict[str, Any] | None:
        done = process.call(
            self._kubectl("get", "job", self.launch.name, "--ignore-not-found", "--output=json")
        )
        if done.returncode:
            raise Unreachable(f"kubectl could not reach the cluster: {done.stderr}")
        return json.loads(done.stdout) if done.stdout else None

    def _kubectl(self, *arguments: str) -> list[str]:
        chosen = {"context": self.settings.context, "namespace": self.settings.namespace}
        return [
            "kubectl",
            *(f"--{name}={value}" for name, value in chosen.items() if value),
            *arguments,
        ]

    def _labels(self) -> dict[str, str]:
        return {
            "app.kubernetes.io/instance": self.launch.name,
            "app.kubernetes.io/managed-by": "dist-train",
        }

    def _manifests(self) -> str:
        launch, name = self.launch, self.launch.name
        bundle = Bundle.pack(launch)
        if len(bundle.content) > _CONFIG_MAP_BYTES:
            raise UsageError(
                "The code does not fit in a ConfigMap's 1 MB. Point --code at a smaller folder, "
                "and put the rest in the image or on the volume."
            )
        labels = self._labels()
        config_map = {
            "data": {"launch.json": json.dumps(launch.record())},
            "binaryData": {"bundle.tar.gz": base64.b64encode(bundle.content).decode()},
        }
        service = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": dict(labels),
            "ports": [{"name": "worker", "port": self.settings.port or PORT}],
        }
        job = {
            "completionMode": "Indexed",
            "completions": launch.workers,
            "parallelism": launch.workers,
            "backoffLimit": self.settings.max_restarts,
            # Each pod's supervisor has done its own restarts by the time that it exits.
            "podFailurePolicy": {
                "rules": [
                    {
                        "action": "Ignore",
                        "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}],
                    },
                    {
                        "action": "Ignore",
                        "onExitCodes": {"operator": "In", "values": [errors.STOPPED]},
                    },
                    {
                        "action": "FailJob",
                        "onExitCodes": {
                            "operator": "In",
                            "values": [errors.CRASHED, errors.BAD_INPUT, errors.DIVERGED],
                        },
                    },
                ]
            },
            "template": {"metadata": {"labels": dict(labels)}, "spec": self._pod()},
        }
        objects: list[tuple[str, str, dict[str, Any]]] = [
            ("v1", "ConfigMap", config_map),
            ("v1", "Service", {"spec": service}),
            ("batch/v1", "Job", {"spec": job}),
        ]
        documents = [
            {
                "apiVersion": version,
                "kind": kind,
                "metadata": {"name": name, "labels": dict(labels)},
                **body,
            }
            for version, kind, body in objects
        ]
        return yaml.safe_dump_all(documents, sort_keys=False)

    def _pod(self) -> dict[str, Any]:
        settings, name = self.settings, self.launch.name
        hosts = ",".join(f"{name}-{index}.{name}" for index in range(self.launch.workers))
        environment = {
            "DIST_TRAIN_LAUNCH": _LAUNCH_MOUNT,
            "DIST_TRAIN_HOSTS": hosts,
            "DIST_TRAIN_JOB": uuid.uuid4().hex[:12],
        }
        requests = {"cpu": settings.cpus_per_worker, "memory": settings.memory}
        volumes: list[dict[str, Any]] = [{"name": "launch", "configMap": {"name": name}}]
        mounts = [{"name": "launch", "mountPath": _LAUNCH_MOUNT}]
        if settings.volume:
            volumes.append(
                {"name": "shared", "persistentVolumeClaim": {"claimName": settings.volume}}
            )
            mounts.append({"name": "shared", "mountPath": settings.mount})
        if settings.gpus_per_worker:  # NCCL needs more shared memory than a pod's 64 MB.
            volumes.append({"name": "shm", "emptyDir": {"medium": "Memory"}})
            mounts.append({"name": "shm", "mountPath": "/dev/shm"})
        container = {
            "name": "worker",
            "image": settings.image,
            "command": [
                "sh",
                "-c",
                _START.replace("$(", "$$("),
                (settings.python or "python3").replace("$", "$$"),
            ],
            "env": [{"name": key, "value": value} for key, value in environment.items()],
            "envFrom": [{"secretRef": {"name": secret}} for secret in settings.secret],
            "ports": [{"name": "worker", "containerPort": settings.port or PORT}],
            "resources": {
                "requests": {key: str(value) for key, value in requests.items() if value},
                "limits": {"nvidia.com/gpu": str(settings.gpus_per_worker)}
                if settings.gpus_per_worker
                else {},
            },
            "volumeMounts": mounts,
        }
        return {
            "subdomain": name,
            "restartPolicy": "Never",
            "terminationGracePeriodSeconds": settings.grace,
            "automountServiceAccountToken": False,
            "containers": [container],
            "volumes": volumes,
        }


def _outcome(job: dict[str, Any]) -> str | None:
    met = {c["type"] for c in job["status"].get("conditions", ()) if c["status"] == "True"}
    return "finished" if "Complete" in met else "failed" if "Failed" in met else None
