"""The manifests, on a real API server with no nodes."""

import base64
import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from teletensor_server.policy.sources import read_settings
from tests.support.workers import eventually, run, unused_address

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.tools


@pytest.fixture(scope="module")
def sh(tmp_path_factory):
    """Runs a command with a KUBECONFIG of its own."""
    folder = tmp_path_factory.mktemp("kubernetes")
    run("certs", folder)
    (folder / "users.csv").write_text("secret,admin,1,system:masters\n")
    store, peer, server = (unused_address() for _ in range(3))
    env = os.environ | {"KUBECONFIG": str(folder / "config"), "KUBECACHEDIR": str(folder)}

    def sh(line, check=True):
        result = subprocess.run(line, shell=True, cwd=ROOT, env=env, capture_output=True, text=True)
        assert not check or (result.returncode, result.stderr) == (0, ""), result.stderr
        return result.stdout

    etcd = f"""etcd --data-dir etcd --listen-client-urls http://{store} --listen-peer-urls
        http://{peer} --advertise-client-urls http://{store}"""
    api = f"""kube-apiserver --etcd-servers http://{store} --bind-address 127.0.0.1 --secure-port
        {server.rpartition(":")[2]} --advertise-address 127.0.0.1 --endpoint-reconciler-type none
        --tls-cert-file server.pem --tls-private-key-file server.key --token-auth-file users.csv
        --service-account-key-file client.pem --service-account-signing-key-file client.key
        --service-account-issuer test --service-cluster-ip-range 10.96.0.0/24"""
    with ExitStack() as stack:
        log = stack.enter_context(open(folder / "log", "w"))
        for command in (etcd, api):
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        ca = folder / "ca.pem"
        sh(f"kubectl config set-cluster c --server https://{server} --certificate-authority {ca}")
        sh("kubectl config set-credentials u --token secret")
        sh("kubectl config set-context x --cluster c --user u && kubectl config use-context x")
        eventually(lambda: sh("kubectl get --raw /readyz", check=False) == "ok", seconds=120)
        yield sh


def test_the_manifests_are_accepted_and_keep_their_token(sh):
    def token():
        return base64.b64decode(sh("kubectl get secret teletensor -o 'jsonpath={.data.token}'"))

    # A pod template that is short of the strictest standard draws a warning, which fails `sh`.
    sh("kubectl label namespace default pod-security.kubernetes.io/warn=restricted")
    sh("make -s kubernetes")
    first = token()
    sh("make -s kubernetes")
    assert (len(first), token()) == (32, first)
    kinds = "statefulset,service,secret,networkpolicy"
    found = json.loads(sh(f"kubectl get {kinds} -l app.kubernetes.io/name=teletensor -o json"))
    by_kind = {each["kind"]: each for each in found["items"]}
    assert by_kind["Service"]["spec"]["clusterIP"] == "None"
    template = by_kind["StatefulSet"]["spec"]["template"]
    labels = template["metadata"]["labels"]
    assert by_kind["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"] == labels
    assert by_kind["Service"]["spec"]["selector"] == labels

    variables = {
        each["name"]: each.get("value", "2").replace("$(POD_NAME)", "teletensor-0")
        for each in template["spec"]["containers"][0]["env"]
    }
    given = read_settings(["--listen", "0.0.0.0"], variables)
    assert (str(given.settings.advertise), given.warnings) == ("teletensor-0.teletensor:7100", [])
    policy = by_kind["NetworkPolicy"]["spec"]
    for rule in (policy["ingress"][0], policy["egress"][0]):
        assert given.settings.data_address.port in [each["port"] for each in rule["ports"]]


def test_the_gpu_variant_is_accepted(sh):
    sh("make -s kubernetes GPU=1")
    found = json.loads(sh("kubectl get statefulset teletensor -o json"))
    (container,) = found["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "teletensor-worker-gpu:0.1.0"
    assert container["resources"]["limits"] == {"cpu": "2", "memory": "16Gi", "nvidia.com/gpu": "1"}


@pytest.mark.parametrize("flags", ["STATE=1", "STATE=1 GPU=1"])
def test_the_variants_with_state_folders_are_accepted(sh, flags):
    sh("kubectl delete statefulset teletensor --ignore-not-found")  # Its claims cannot be changed.
    sh(f"make -s kubernetes {flags}")
    spec = json.loads(sh("kubectl get statefulset teletensor -o json"))["spec"]
    (container,), (claim,) = spec["template"]["spec"]["containers"], spec["volumeClaimTemplates"]
    variables = {each["name"]: each.get("value") for each in container["env"]}
    mounts = {each["name"]: each["mountPath"] for each in container["volumeMounts"]}
    assert variables["TELETENSOR_STATE_DIR"].startswith(mounts[claim["metadata"]["name"]] + "/")
    assert "TELETENSOR_TOKEN" in variables and "tmp" in mounts
    assert ("gpu" in container["image"]) == ("GPU" in flags)
