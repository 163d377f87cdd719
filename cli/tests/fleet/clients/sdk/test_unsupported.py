import pytest
from e2b import Sandbox, SandboxException, Volume


@pytest.mark.oldest
@pytest.mark.parametrize("call", [lambda: Volume.create("data"), Volume.list])
def test_a_call_for_volumes_is_refused_by_name(call):
    with pytest.raises(Exception, match="(?i)not support.*volumes"):
        call()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"volume_mounts": {"/data": "data"}}, "volumeMounts"),
        ({"iam": {"tokens": {"own": {"audience": "api", "token_type": "JWT-SVID"}}}}, "iam"),
        ({"network": {"egress_proxy": {"address": "proxy.test:1080"}}}, "egressProxy"),
        ({"network": {"dns_servers": ["203.0.113.53"]}}, "dnsServers"),
        ({"network": {"https_ports": [8443]}}, "httpsPorts"),
        ({"lifecycle": {"on_timeout": "pause", "paused_retention": 3600}}, "pausedRetentionSeconds"),
    ],
)
def test_an_option_is_refused_by_name_and_nothing_starts(options, name):
    before = len(Sandbox.list().next_items())
    with pytest.raises(SandboxException, match=f"not support.*{name}"):
        Sandbox.create(**options)
    assert len(Sandbox.list().next_items()) == before


def test_a_missing_interpreter_says_how_to_build_it(tenant):
    with pytest.raises(SandboxException, match="mayfly e2b interpreter"):
        Sandbox.create("code-interpreter-v1", api_key=tenant().api_key)


def test_mcp_fails_by_name_on_a_template_that_lacks_it():
    with pytest.raises(SandboxException, match="mcp-gateway"):
        Sandbox.create("base", mcp={"exa": {"apiKey": "none"}})
