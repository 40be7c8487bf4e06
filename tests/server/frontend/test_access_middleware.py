"""Access rules, on an application without an engine. See also `tests/faults/test_access.py`."""

import pytest
from starlette.testclient import WebSocketDenialResponse

from tests.server.frontend.app_client import create_app_client

API_KEY = "s3cret/+="
AUTHORIZED_STATUS = 503  # an authorized request reaches its route, which finds no engine


def test_paths_other_than_static_files_require_key():
    client = create_app_client(api_key=API_KEY)
    paths = ("/page/models", "/openapi.json", "/metrics", "/static/", "/static/%2e%2e/app.py")
    assert {client.get(path).status_code for path in paths} == {401}
    assert {client.post(path).status_code for path in ("/", "/page/transcript")} == {401}


@pytest.mark.parametrize(
    ("encoded_key", "expected_status"), [("s3cret%2F%2b%3D", AUTHORIZED_STATUS), ("s3cret%2F", 401)]
)
def test_key_in_subprotocol_is_percent_decoded(encoded_key, expected_status):
    subprotocols = ["realtime", f"openai-insecure-api-key.{encoded_key}"]
    connection = create_app_client(api_key=API_KEY).websocket_connect("/v1/realtime", subprotocols)
    with pytest.raises(WebSocketDenialResponse) as denial, connection:
        pass
    assert denial.value.status_code == expected_status


@pytest.mark.parametrize(
    ("origin", "expected_status"),
    [
        ("https://keel.example", AUTHORIZED_STATUS),
        ("http://keel.example", AUTHORIZED_STATUS),
        ("https://other.example", 403),
        ("https://keel.example:8443", 403),
        ("http://[", 403),
    ],
)
def test_origin_check_without_key_accepts_only_requested_host(origin, expected_status):
    client = create_app_client(allowed_hosts=["*.example"])
    response = client.get("/page/models", headers={"Host": "keel.example", "Origin": origin})
    assert response.status_code == expected_status


@pytest.mark.parametrize("settings", [{}, {"host": "0.0.0.0", "allow_anonymous": True}])
def test_host_check_without_key_accepts_only_localhost_addresses_and_allowed_hosts(settings):
    client = create_app_client(allowed_hosts="Keel, *.corp.example", **settings)
    accepted_hosts = ["localhost:8000", "LOCALHOST.", "app.localhost", "10.0.0.1", "[::1]:8000"]
    accepted_hosts += ["keel:8000", "speech.corp.example"]
    rejected_hosts = ["rebound.example", "localhost.example", "127.0.0.1.example", "keel.example"]
    rejected_hosts += ["notlocalhost", "notcorp.example", "[", ""]
    statuses = {
        host: client.get("/page/models", headers={"Host": host}).status_code
        for host in accepted_hosts + rejected_hosts
    }
    expected = dict.fromkeys(accepted_hosts, AUTHORIZED_STATUS) | dict.fromkeys(rejected_hosts, 403)
    assert statuses == expected


@pytest.mark.parametrize("path", ["/", "/metrics", "/v1/models"])
def test_foreign_host_with_forwarding_headers_gets_403_that_names_setting(path):
    headers = {"Host": "rebound.example", "X-Forwarded-Proto": "https"}
    response = create_app_client().get(path, headers=headers | {"X-Forwarded-Host": "localhost"})
    assert response.status_code == 403
    assert "`rebound.example`. Add that name to `allowed_hosts`" in response.text


@pytest.mark.parametrize(
    ("settings", "path"),
    [
        ({}, "/health"),
        ({"api_key": API_KEY}, "/page/models"),
        ({"allowed_hosts": "*"}, "/page/models"),
        ({"host": "keel.example", "allow_anonymous": True}, "/page/models"),
    ],
)
def test_host_check_exempts_health_key_wildcard_and_listening_name(settings, path):
    headers = {"Host": "keel.example", "Authorization": f"Bearer {API_KEY}"}
    assert create_app_client(**settings).get(path, headers=headers).status_code == AUTHORIZED_STATUS
