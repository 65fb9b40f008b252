"""API keys, the Host and Origin checks, and CORS."""

import pytest
from fixtures.loopback_server import run_server

ORIGIN = "https://app.example.invalid"


@pytest.mark.parametrize("headers", [{"Origin": ORIGIN}, {"Host": "example.invalid"}])
def test_server_without_a_key_refuses_other_sites(headers, server):
    response = server.request("/v1/models", headers=headers)
    assert response.status_code == 403
    assert "access-control-allow-origin" not in response.headers


def test_key_protects_all_but_health_and_static_pages(runtimes):
    with run_server(runtimes, api_key="secret") as server:
        for path in ("/v1/models", "/metrics", "/missing"):
            assert server.request(path).status_code == 401
        assert server.request("/v1/models", headers={"Authorization": "Bearer wrong"}).status_code == 401
        for path in ("/health", "/", "/static/playground.js", "/docs", "/openapi.json"):
            assert server.request(path).status_code == 200
        assert server.openai.models.retrieve("base").id == "base"


@pytest.mark.parametrize("api_key", [None, "secret"])
def test_cors_allows_only_the_named_origins(api_key, runtimes):
    preflight_headers = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with run_server(runtimes, api_key=api_key, cors_origins=[ORIGIN]) as server:
        for origin, allowed_origin in [(ORIGIN, ORIGIN), ("https://other.example.invalid", None)]:
            response = server.request("/v1/models", headers={"Origin": origin, **preflight_headers}, method="OPTIONS")
            assert response.headers["access-control-allow-origin"] == allowed_origin
        response = server.request("/v1/models", headers={"Origin": ORIGIN, "Authorization": "Bearer secret"})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (200, ORIGIN)
