"""The alert rules and the dashboard, in a real Prometheus."""

import json
import math
import re
import shutil
from pathlib import Path

import httpx
import pytest
import yaml

from tests.deploy.programs import (
    DOCKER_DIRECTORY,
    get_free_address,
    is_listening,
    require_programs,
    requires_deploy_tests,
    run_command,
    run_in_background,
)
from tests.support.clients import RealtimeClient
from tests.support.data import get_test_checkpoint, load_test_clips
from tests.support.server import Server, wait_until

RULES_PATH = DOCKER_DIRECTORY / "prometheus" / "rules.yml"
RULE_TESTS_PATH = Path(__file__).with_name("rules_test.yml")


def load_rules():
    return [
        rule
        for group in yaml.safe_load(RULES_PATH.read_text())["groups"]
        for rule in group["rules"]
    ]


def load_dashboard_queries():
    """Return the dashboard's PromQL queries, with Grafana's variables substituted."""
    dashboard = json.loads((DOCKER_DIRECTORY / "grafana" / "dashboard.json").read_text())
    [instance_variable] = dashboard["templating"]["list"]
    all_instances = instance_variable["allValue"]
    return [
        target["expr"].replace("$instance", all_instances).replace("$__rate_interval", "1m")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]


@requires_deploy_tests
@require_programs("promtool")
def test_rule_tests_pass_and_cover_every_alert():
    run_command("promtool", "test", "rules", RULE_TESTS_PATH)
    cases = yaml.safe_load(RULE_TESTS_PATH.read_text())["tests"]
    checks = [check for case in cases for check in case.get("alert_rule_test", [])]
    fired_alerts = {check["alertname"] for check in checks if "exp_alerts" in check}
    assert fired_alerts == {rule["alert"] for rule in load_rules() if "alert" in rule}


@pytest.fixture
def server():
    with Server(get_test_checkpoint("nemotron-en"), key="secret") as server:
        yield server


@pytest.fixture
def query_prometheus(server, tmp_path):
    """Yield a query function. Only the target, key path and intervals differ from the config."""
    config = yaml.safe_load((DOCKER_DIRECTORY / "prometheus" / "prometheus.yml").read_text())
    config["global"] = dict.fromkeys(config["global"], "1s")
    [job] = config["scrape_configs"]
    job["static_configs"] = [{"targets": [server.url.removeprefix("http://")]}]
    job["authorization"]["credentials_file"] = "key"
    (tmp_path / "key").write_text(server.key)
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(RULES_PATH, tmp_path)
    address = get_free_address()
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    with (
        run_in_background("prometheus", f"--web.listen-address={address}", *flags),
        httpx.Client(base_url=f"http://{address}", trust_env=False) as client,
    ):
        wait_until(lambda: is_listening(address) and client.get("/-/ready").is_success)
        yield lambda query: client.get("/api/v1/query", params={"query": query}).json()["data"]


@requires_deploy_tests
@require_programs("prometheus")
def test_dashboard_and_rule_queries_return_data_from_real_server(server, query_prometheus):
    def query_values(query):
        return [float(series["value"][1]) for series in query_prometheus(query)["result"]]

    assert wait_until(lambda: query_values('up{job="keel"}')) == [1]
    with RealtimeClient(server) as client, RealtimeClient(server):
        client.configure()
        client.transcribe_turn(load_test_clips()[3].samples)
        wait_until(
            lambda: query_values("keel:use:ratio") == [2 / server.get_metric("keel_streams_limit")]
        )
    wait_until(lambda: query_values("rate(keel_stream_lag_seconds_count[1m]) > 0"))

    for query in load_dashboard_queries():
        assert query_values(query) and all(map(math.isfinite, query_values(query))), query
    for name in {
        name for rule in load_rules() for name in re.findall(r"keel[_:][\w:]+", rule["expr"])
    }:
        assert query_values(name), name

    assert not query_values('ALERTS{alertstate="firing"}')
    server.get_engine_process().kill()
    wait_until(lambda: query_values('ALERTS{alertname="KeelRestarting",alertstate="firing"}'))
