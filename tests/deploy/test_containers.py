"""Checks of the Compose files and the Kubernetes manifests that need no running container."""

import json
import os
import subprocess

import httpx
import pytest
import yaml

from server.process import DRAIN_TIMEOUT_SECONDS
from server.settings import load_settings
from tests.deploy.programs import (
    DOCKER_DIRECTORY,
    get_free_address,
    is_listening,
    require_programs,
    requires_deploy_tests,
    run_command,
    run_in_background,
)
from tests.support.server import wait_until

MAX_SHUTDOWN_SECONDS = DRAIN_TIMEOUT_SECONDS + 3  # then the supervisor kills its children
SECRETS = {"KEEL_API_KEY": "key", "GRAFANA_PASSWORD": "password"}
COMPOSE_COMMAND = ["docker-compose", "-f", DOCKER_DIRECTORY / "compose.yaml"]


def make_minimal_env(variables):
    return {"PATH": os.environ["PATH"]} | variables


@require_programs("docker-compose")
@pytest.mark.parametrize(
    "extra_arguments", [[], ["-f", DOCKER_DIRECTORY / "compose.cuda.yaml"]], ids=["cpu", "cuda"]
)
def test_compose_binds_to_loopback_and_allows_time_to_drain(extra_arguments):
    config = run_command(
        *COMPOSE_COMMAND, *extra_arguments, "config", "--format=json", env=make_minimal_env(SECRETS)
    )
    services = json.loads(config)["services"]
    for service in services.values():
        assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
        for volume in service["volumes"]:
            assert volume["type"] == "volume" or (DOCKER_DIRECTORY / volume["source"]).exists()
    assert int(services["keel"]["stop_grace_period"].removesuffix("s")) > MAX_SHUTDOWN_SECONDS


@require_programs("docker-compose")
@pytest.mark.parametrize("secret_name", SECRETS)
def test_compose_fails_when_secret_is_empty(secret_name):
    env = make_minimal_env(SECRETS | {secret_name: ""})
    result = subprocess.run([*COMPOSE_COMMAND, "config"], env=env, capture_output=True, text=True)
    assert result.returncode and secret_name in result.stderr


def test_pod_has_valid_settings_and_allows_time_to_drain(monkeypatch):
    deployment, *_ = yaml.safe_load_all((DOCKER_DIRECTORY / "kubernetes" / "keel.yaml").read_text())
    pod = deployment["spec"]["template"]["spec"]
    [container] = pod["containers"]
    _, pre_stop_seconds = container["lifecycle"]["preStop"]["exec"]["command"]
    assert pod["terminationGracePeriodSeconds"] > int(pre_stop_seconds) + MAX_SHUTDOWN_SECONDS

    for variable in container["env"]:
        monkeypatch.setenv(variable["name"], variable.get("value", "from-a-secret"))
    if pod.get("enableServiceLinks", True):
        monkeypatch.setenv("KEEL_PORT", "tcp://10.96.0.2:8000")
    setting_names = {
        variable["name"].removeprefix("KEEL_").lower() for variable in container["env"]
    }
    assert setting_names <= load_settings(host="0.0.0.0").model_fields_set


@pytest.fixture
def kubectl(tmp_path):
    """Yield a function that runs kubectl against a local API server that has no nodes."""
    etcd_address, peer_address, api_address = (get_free_address() for _ in range(3))
    key_path, tokens_path = tmp_path / "key.pem", tmp_path / "tokens.csv"
    run_command("openssl", "genrsa", "-out", key_path)
    tokens_path.write_text("token,admin,admin,system:masters\n")
    etcd_flags = [
        f"--listen-client-urls=http://{etcd_address}",
        f"--advertise-client-urls=http://{etcd_address}",
        f"--listen-peer-urls=http://{peer_address}",
    ]
    api_server_flags = [
        f"--etcd-servers=http://{etcd_address}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        f"--secure-port={api_address.partition(':')[2]}",
        f"--cert-dir={tmp_path}",
        f"--token-auth-file={tokens_path}",
        "--service-account-issuer=keel",
        f"--service-account-key-file={key_path}",
        f"--service-account-signing-key-file={key_path}",
    ]
    connection_flags = [
        f"--server=https://{api_address}",
        "--token=token",
        "--insecure-skip-tls-verify",
    ]
    with (
        run_in_background("etcd", *etcd_flags, cwd=tmp_path),
        run_in_background("kube-apiserver", *api_server_flags),
        httpx.Client(verify=False, trust_env=False) as client,
    ):
        readiness_request = {
            "url": f"https://{api_address}/readyz",
            "headers": {"Authorization": "Bearer token"},
        }
        wait_until(
            lambda: is_listening(api_address) and client.get(**readiness_request).is_success,
            timeout=120,
        )
        env = make_minimal_env({"HOME": str(tmp_path)})  # excludes the user's kubeconfig
        yield lambda *arguments, **options: run_command(
            "kubectl", *connection_flags, *arguments, env=env, **options
        )


@requires_deploy_tests
@require_programs("kubectl", "kube-apiserver", "etcd", "openssl")
def test_kubernetes_accepts_manifests_under_restricted_pod_security(kubectl):
    manifests = yaml.safe_load_all(kubectl("kustomize", DOCKER_DIRECTORY / "kubernetes"))
    built_in_manifests = [manifest for manifest in manifests if manifest["kind"] != "PodMonitor"]
    kubectl("create", "namespace", "speech")
    kubectl("label", "namespace", "speech", "pod-security.kubernetes.io/warn=restricted")
    strict_flags = ["--namespace=speech", "--validate=strict", "--warnings-as-errors"]
    output = kubectl(
        "apply", *strict_flags, "--filename=-", input=yaml.safe_dump_all(built_in_manifests)
    )
    assert output.count(" created") == 4
