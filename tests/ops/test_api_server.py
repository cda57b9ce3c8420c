"""The chart's output, checked by a real Kubernetes API server on loopback."""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack, suppress

import pytest

from tests.ops.helm import EVERYTHING, PRESETS, Refused, Release, need, run, tool
from tests.support.cluster import wait_until
from tests.support.ports import free_port

pytestmark = [pytest.mark.slow, pytest.mark.extended]


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    crd = need(os.environ.get("RAYSERVICE_CRD"), "RAYSERVICE_CRD, the path of KubeRay's ray.io_rayservices.yaml")
    etcd, server, client, openssl = map(tool, ["etcd", "kube-apiserver", "kubectl", "openssl"])
    folder, token, port = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex(16), free_port()
    store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    run(openssl, "genrsa", "-out", folder / "sa.key", "2048")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    flags = {
        etcd: f"--data-dir=etcd --unsafe-no-fsync --listen-client-urls={store} --advertise-client-urls={store}"
        f" --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}",
        server: f"--etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={port}"
        " --endpoint-reconciler-type=none --cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC"
        " --service-account-key-file=sa.key --service-account-signing-key-file=sa.key"
        " --service-account-issuer=https://127.0.0.1 --service-cluster-ip-range=10.0.0.0/24",
    }
    access = [f"--kubeconfig={os.devnull}", f"--server=https://127.0.0.1:{port}", f"--token={token}"]
    access += [f"--certificate-authority={folder}/certs/apiserver.crt", f"--cache-dir={folder}/cache"]

    def kubectl(*words, stdin=""):
        return run(client, *access, *words, stdin=stdin)

    def answers(*words):
        assert all(process.poll() is None for process in processes), (folder / "log").read_text()[-3000:]
        with suppress(Refused):
            return kubectl(*words) is not None

    def check(objects):
        manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": list(objects)})
        return kubectl("create", "--dry-run=server", "--validate=strict", "-f", "-", stdin=manifest)

    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for program, words in flags.items():
            process = stack.enter_context(subprocess.Popen([program, *words.split()], cwd=folder, stderr=log))
            stack.callback(process.kill)
            processes.append(process)
        wait_until(lambda: answers("get", "--raw", "/readyz") and answers("get", "namespace", "default"))
        kubectl("create", "-f", crd)
        kubectl("create", "serviceaccount", "default")
        kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
        wait_until(lambda: answers("get", "rayservices"))
        yield check


def as_pods(release):
    """The CRD checks only a template's shape. As a pod, its values and its security are checked too."""
    return [
        {"apiVersion": "v1", "kind": "Pod", "metadata": pod["metadata"] | {"name": name}, "spec": pod["spec"]}
        for name, pod in release.pods.items()
    ]


@pytest.mark.parametrize(("preset", "values"), [*((preset, {}) for preset in PRESETS), ("prefill-decode", EVERYTHING)])
def test_the_server_accepts(dry_run, preset, values):
    release = Release(preset, **values)
    # A PodMonitor's CRD is another project's.
    objects = [item for item in release.items if item["kind"] != "PodMonitor"] + as_pods(release)
    assert dry_run(objects).count("created (server dry run)") == len(objects)


def test_the_server_is_strict(dry_run):
    release = Release("cpu")
    release.groups["talker"]["maxReplica"] = 2
    with pytest.raises(Refused, match=r"unknown field.*maxReplica"):
        dry_run(release.objects.values())
    with pytest.raises(Refused, match="runAsNonRoot"):
        dry_run(as_pods(Release("cpu", podSecurityContext={"runAsNonRoot": False})))
