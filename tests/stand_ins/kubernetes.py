"""A real Kubernetes API server and Job controller on loopback. With no kubelet, no pod starts."""

import contextlib
import json
import os
import subprocess

from processes import CLUSTER_PROGRAMS, free_ports, wait_for


@contextlib.contextmanager
def serving(folder):
    """Yields the environment in which `kubectl` reaches it, with the contexts `a` and `b`."""
    store, peers, port = free_ports(3)
    key, certificates, config = folder / "key.pem", folder / "certificates", folder / "config"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    (folder / "tokens").write_text("secret,tester,1,system:masters\n")
    cluster = {
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": str(certificates / "apiserver.crt"),
    }
    contexts = [
        {"name": name, "context": {"cluster": "c", "user": "u", "namespace": namespace}}
        for name, namespace in (("a", "default"), ("b", "kube-public"))
    ]
    members = {
        "clusters": [{"name": "c", "cluster": cluster}],
        "users": [{"name": "u", "user": {"token": "secret"}}],
    }
    config.write_text(json.dumps({"current-context": "a", "contexts": contexts, **members}))
    own = {"KUBECONFIG": str(config), "PATH": f"{CLUSTER_PROGRAMS}:{os.environ['PATH']}"}
    own["KUBECACHEDIR"] = str(folder / "cache")

    def start(program, **flags):
        command = [program, *(f"--{n.replace('_', '-')}={value}" for n, value in flags.items())]
        with open(folder / f"{program}.log", "w") as log:
            process = subprocess.Popen(command, env=os.environ | own, stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.kill)

    def answers(*arguments):
        command = ["kubectl", "get", *arguments]
        return not subprocess.run(command, env=os.environ | own, capture_output=True).returncode

    with contextlib.ExitStack() as stack:
        etcd = f"http://127.0.0.1:{store}"
        start(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=f"http://127.0.0.1:{peers}",
        )
        start(
            "kube-apiserver",
            etcd_servers=etcd,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            secure_port=port,
            cert_dir=certificates,
            endpoint_reconciler_type="none",
            token_auth_file=folder / "tokens",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_account_issuer="https://127.0.0.1",
            service_cluster_ip_range="10.0.0.0/24",
        )
        wait_for(lambda: answers("--raw=/readyz"), 120)
        start(
            "kube-controller-manager",
            kubeconfig=config,
            leader_elect="false",
            secure_port=0,
            controllers="job,garbagecollector,serviceaccount",
        )
        wait_for(lambda: answers("serviceaccount", "default"), 120)
        yield own
