"""The playground's files, /docs and /openapi.json."""

import re

from regraft.engine.sampling_params import SamplingParams


def test_pages_load_only_files_of_this_server(server):
    assert "default-src 'self'" in server.request("/").headers["content-security-policy"]
    for path in ("/", "/docs"):
        urls = re.findall(r'(?:src|href)="([^"#]+)"', server.request(path).text)
        assert "static/style.css" in urls
        for url in set(urls) - {"data:,"}:
            assert server.request(f"/{url.removeprefix('./')}").status_code == 200
    for name in ("playground.js", "api.js"):
        response = server.request(f"/static/{name}")
        assert "javascript" in response.headers["content-type"]
        assert not re.search(r"innerHTML|outerHTML|insertAdjacentHTML|https?://", response.text)


def test_openapi_document_describes_every_route_and_sampling_parameter(server):
    response = server.request("/openapi.json")
    document = response.json()
    schemas = document["components"]["schemas"]
    assert {"/v1/chat/completions", "/v1/completions", "/v1/models", "/classify"} <= document["paths"].keys()
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', response.text)) <= schemas.keys()
    expected = {name.replace("_new_", "_") for name in SamplingParams.model_fields}
    assert expected <= schemas["ChatCompletionRequest"]["properties"].keys()
    page = server.request("/docs").text
    assert all(f"<code>{name}</code>" in page for name in expected)
