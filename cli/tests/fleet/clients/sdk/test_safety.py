"""What holds at the gRPC API must hold here too."""

import json

import pytest
from e2b import AuthenticationException, NotFoundException, RateLimitException, Sandbox, SandboxException
from support import curl, output, port_url


def e2b_form(key):
    return f"e2b_{key.strip().encode().hex()}"


def changes(sandbox_id, api_key):
    return [
        lambda: Sandbox.connect(sandbox_id, api_key=api_key),
        lambda: Sandbox.set_timeout(sandbox_id, 1, api_key=api_key),
        lambda: Sandbox.pause(sandbox_id, api_key=api_key),
        lambda: Sandbox.fork(sandbox_id, api_key=api_key),
        lambda: Sandbox.create_snapshot(sandbox_id, api_key=api_key),
        lambda: Sandbox.update_network(sandbox_id, {"allow_internet_access": False}, api_key=api_key),
    ]


@pytest.mark.oldest
@pytest.mark.tls
def test_an_unknown_key_is_refused():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key=e2b_form("nonesuch"))


def test_another_tenant_finds_nothing(sandbox, tenant, create):
    stranger, its_id = tenant().api_key, sandbox.sandbox_id
    reads = [
        lambda call=call: call(its_id, api_key=stranger) for call in (Sandbox.get_info, Sandbox.get_metrics)
    ]
    for call in changes(its_id, stranger) + reads:
        with pytest.raises(NotFoundException):
            call()
    assert not Sandbox.kill(its_id, api_key=stranger)
    assert Sandbox.list(api_key=stranger).next_items() == []

    own = create(api_key=stranger)
    header = ("--header", f"X-Access-Token: {own._envd_access_token}")
    assert curl(f"{port_url(own, 49983)}/files?path=/etc/passwd", *header)[0] == 200
    assert curl(f"{port_url(sandbox, 49983)}/files?path=/etc/passwd", *header)[0] in (401, 502)

    snapshot = own.create_snapshot().snapshot_id
    with pytest.raises(SandboxException, match="404"):
        create(snapshot)
    assert not Sandbox.delete_snapshot(snapshot)
    assert output(sandbox, "echo unharmed") == "unharmed"


def test_a_read_key_only_reads(sandbox, mayfly):
    reader = e2b_form(mayfly("tenant", "key", "create", "default", "--scope", "read"))
    assert Sandbox.get_info(sandbox.sandbox_id, api_key=reader).metadata == {"role": "shared"}
    others = [
        lambda: Sandbox.create(api_key=reader),
        lambda: Sandbox.kill(sandbox.sandbox_id, api_key=reader),
    ]
    for call in changes(sandbox.sandbox_id, reader) + others:
        with pytest.raises(SandboxException, match="403.*scope"):
            call()


def test_a_revoked_key_takes_its_tokens_and_signed_urls_along(sandbox, mayfly):
    key = e2b_form(mayfly("tenant", "key", "create", "default", "--label", "doomed"))
    same = Sandbox.connect(sandbox.sandbox_id, api_key=key)
    url = same.download_url("/etc/passwd")
    assert curl(url)[0] == 200 and output(same, "echo in") == "in"

    keys = json.loads(mayfly("tenant", "key", "list", "--json"))
    mayfly("tenant", "key", "revoke", next(key["id"] for key in keys if key["label"] == "doomed"))
    assert curl(url)[0] == 401
    for call in (same.get_info, lambda: same.commands.run("true"), lambda: same.files.read("/etc/passwd")):
        with pytest.raises(AuthenticationException):
            call()
    assert output(sandbox, "echo in") == "in"


def test_root_needs_its_grant(tenant, create):
    with pytest.raises(SandboxException, match="403.*root"):
        create(api_key=tenant(root=False).api_key)


def test_a_full_quota_refuses_and_the_audit_log_names_the_key(tenant, create, mayfly):
    owner = tenant("--vms", "1")
    sandbox = create(api_key=owner.api_key)
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        create(api_key=owner.api_key, retries=0)
    assert len(Sandbox.list(api_key=owner.api_key).next_items()) == 1
    sandbox.commands.run("echo audited")
    sandbox.kill()
    create(api_key=owner.api_key)

    [key] = json.loads(mayfly("tenant", "key", "list", owner.name, "--json"))
    events = json.loads(mayfly("audit", "--json", key=owner.key))
    about = [json.dumps(event) for event in events if sandbox.sandbox_id in json.dumps(event)]
    assert any("echo audited" in event and key["id"] in event for event in about), about
