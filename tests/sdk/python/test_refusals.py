"""What the server will not do, and how it says so."""

import pytest
from e2b import AuthenticationException, Sandbox, SandboxException, SandboxQuery, Secret

METADATA = {"suite": "refusals"}
TOKEN = Secret.iam_token(audience="example.test", token_type="JWT-SVID")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"mcp": {"duckduckgo": {}}}, "`mcp` is not supported"),
        ({"iam": {"tokens": {"cloud": TOKEN}}}, "`iam` is not supported"),
        ({"network": {"egress_proxy": {"address": "proxy.test:1080"}}}, "`egressProxy` is not"),
        ({"template": "ubunto"}, "ubunto"),
        ({"cpu_count": 10_000}, "10000"),
        ({"network": {"allow_out": ["example.test"]}}, "0.0.0.0/0"),
    ],
)
def test_a_refused_create_names_the_cause_and_leaves_nothing(options, cause):
    with pytest.raises(SandboxException, match=cause):
        Sandbox.create(**{"metadata": METADATA, **options})
    assert Sandbox.list(SandboxQuery(metadata=METADATA)).next_items() == []


def test_an_egress_proxy_is_refused_in_an_update_too(shared):
    with pytest.raises(SandboxException, match="`egressProxy` is not supported"):
        shared.update_network({"egress_proxy": {"address": "proxy.test:1080"}})


def test_a_wrong_key_is_an_authentication_error():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_" + "0" * 40)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v2/sandboxes", "{"),
        ("/v2/sandboxes", '{"timeout": -1}'),
        ("/v2/sandboxes", '{"timeout": 1e30}'),
        ("/v2/sandboxes", '{"cpuCount": 0}'),
        ("/v2/sandboxes", '{"gpuCount": 1}'),
        (
            "/v2/sandboxes",
            '{"autoPause":true,"autoPauseMemory":false,"autoResume":{"enabled":true}}',
        ),
        ("/v2/sandboxes?state=asleep", None),
        ("/v2/sandboxes?limit=101", None),
        ("/v2/sandboxes?nextToken=x", None),
    ],
)
def test_bad_input_gets_400_in_e2bs_shape(api, path, body):
    headers = {"Content-Type": "application/json"}
    reply = api.request("POST" if body else "GET", path, content=body, headers=headers)
    assert reply.status_code == reply.json()["code"] == 400
    assert reply.json()["message"]
