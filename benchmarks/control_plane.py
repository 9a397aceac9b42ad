"""etcd and kube-apiserver alone, on loopback, with the chart installed and its operator run as a process."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

from tests.support.clients import eventually
from tests.support.cluster import OPERATOR, run
from tests.support.manifests import ROOT

AUDIT = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "rules": [{"level": "Metadata", "users": [OPERATOR]}, {"level": "None"}],
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class ControlPlane(ExitStack):
    def __enter__(self):
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._port, self._etcd, token = free_port(), f"http://127.0.0.1:{free_port()}", secrets.token_hex(16)
        (self.folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        (self.folder / "audit.json").write_text(json.dumps(AUDIT))
        run("openssl", "genrsa", "-out", self.folder / "accounts.key", 2048)
        self.kubeconfig = self._kubeconfig("admin", token)
        try:
            urls = [f"--{kind}-client-urls={self._etcd}" for kind in ("listen", "advertise")]
            urls.append(f"--listen-peer-urls=http://127.0.0.1:{free_port()}")
            self._spawn("etcd", ["etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync", *urls])
            self.start_api()
        except BaseException:
            self.close()
            raise
        return self

    def start_api(self):
        here = self.folder
        flags = {
            "etcd-servers": self._etcd,
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self._port,
            "endpoint-reconciler-type": "none",
            "cert-dir": here,
            "token-auth-file": here / "tokens.csv",
            "authorization-mode": "RBAC",
            "disable-admission-plugins": "ServiceAccount,TaintNodesByCondition",  # no controller follows them up
            "service-account-issuer": "https://kubernetes.default.svc",
            "service-account-key-file": here / "accounts.key",
            "service-account-signing-key-file": here / "accounts.key",
            "service-cluster-ip-range": "10.96.0.0/16",
            "audit-policy-file": here / "audit.json",
            "audit-log-path": here / "audit.log",
        }
        self.api = self._spawn("api", ["kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())])
        eventually(lambda: not self.kubectl("get", "--raw", "/readyz", check=False).returncode, 120, 0.5)

    def _spawn(self, name, command, env=None):
        log = self.enter_context((self.folder / f"{name}.log").open("a"))
        process = self.enter_context(subprocess.Popen(command, stdout=log, stderr=log, env=env))
        self.callback(process.kill)
        return process

    def _kubeconfig(self, name, token):
        cluster = {"server": f"https://127.0.0.1:{self._port}", "certificate-authority": f"{self.folder}/apiserver.crt"}
        config = {
            "current-context": "bare",
            "contexts": [{"name": "bare", "context": {"cluster": "bare", "user": name}}],
            "clusters": [{"name": "bare", "cluster": cluster}],
            "users": [{"name": name, "user": {"token": token}}],
        }
        (path := self.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
        return str(path)

    def kubectl(self, *arguments, stdin=None, check=True):
        return run("kubectl", "--kubeconfig", self.kubeconfig, *arguments, stdin=stdin, check=check)

    def install(self, *flags):
        where = ["--kubeconfig", self.kubeconfig, "--namespace", "shardwright", "--create-namespace"]
        run("helm", "upgrade", "--install", "shardwright", ROOT / "helm/shardwright", *where, *flags)
        self.kubectl("wait", "--for=condition=Established", "crd", "--all")

    def start_operator(self, host="127.0.0.1"):
        """With the chart's environment and rights."""
        found = self.kubectl("-n", "shardwright", "get", "deploy/shardwright-operator", "-o", "json").stdout
        (container,) = json.loads(found)["spec"]["template"]["spec"]["containers"]
        token = self.kubectl("-n", "shardwright", "create", "token", "shardwright-operator").stdout.strip()
        env = {name: value for name, value in os.environ.items() if not name.startswith("KUBERNETES_")}
        env |= {item["name"]: item.get("value", "") for item in container["env"]}
        env |= {"KUBECONFIG": self._kubeconfig("operator", token), "SHARDWRIGHT_LISTEN": host}
        return self._spawn(f"operator-{host}", [sys.executable, *container["command"][1:]], env)

    def requests(self):
        """All that the operator has made, by verb and resource, from the API server's audit log."""
        lines = (self.folder / "audit.log").read_text().split("\n")[:-1]
        events = (json.loads(line) for line in lines if '"RequestReceived"' in line)
        return Counter((event["verb"], event.get("objectRef", {}).get("resource", "")) for event in events)
