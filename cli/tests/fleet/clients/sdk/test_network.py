import json

import pytest
from e2b import ALL_TRAFFIC, SandboxException
from support import output


def reaches(sandbox, host):
    return output(sandbox, f"curl -s --max-time 60 http://{host}/ || true") == "hello"


@pytest.mark.oldest
def test_nothing_is_reached_unless_it_is_asked_for(sandbox, site):
    before = site.requests()
    assert not reaches(sandbox, f"www.{site.domain}") and not reaches(sandbox, site.ip)
    assert site.requests() == before


def test_an_update_replaces_the_rules_of_a_running_sandbox(create, site):
    first, second = f"first.{site.domain}", f"second.{site.domain}"
    sandbox = create(network={"allow_out": [first], "deny_out": [ALL_TRAFFIC]})
    assert reaches(sandbox, first) and not reaches(sandbox, second)

    sandbox.update_network({"allow_out": [second], "deny_out": [ALL_TRAFFIC]})
    assert reaches(sandbox, second) and not reaches(sandbox, first)
    assert sandbox.get_info().network["allow_out"] == [second]

    sandbox.update_network({"allow_out": [ALL_TRAFFIC]})
    assert reaches(sandbox, site.ip) and not reaches(sandbox, f"private.{site.domain}")

    sandbox.update_network({"allow_internet_access": False})
    assert not reaches(sandbox, site.ip) and not reaches(sandbox, second)


def test_a_header_is_added_outside_the_vm_and_changes_live(create, site, mayfly):
    api, other = f"api.{site.domain}", f"other.{site.domain}"

    def network(token):
        rules = {api: [{"transform": {"headers": {"Authorization": f"Bearer {token}", "X-Team": "evals"}}}]}
        return {"allow_out": [api, other], "deny_out": [ALL_TRAFFIC], "rules": rules}

    def heard(host):
        echoed = output(sandbox, f"curl -sS -H 'Authorization: own' https://{host}/echo")
        assert "sesame" not in echoed
        headers = site.requests()[-1]["headers"]
        return headers["authorization"], headers.get("x-team")

    sandbox = create(network=network("sesame-one"))
    assert heard(api) == ("Bearer sesame-one", "evals")
    sandbox.update_network(network("sesame-two"))
    assert heard(api) == ("Bearer sesame-two", "evals")
    assert "sesame" not in mayfly("sandbox", "list", "--json") + mayfly("audit", "--json")

    sandbox.update_network({"allow_out": [api], "deny_out": [ALL_TRAFFIC]})
    output(sandbox, f"curl -sS -H 'Authorization: own' http://{api}/")
    assert site.requests()[-1]["headers"]["authorization"] == "own"


def test_a_tenant_gets_its_default_and_no_more_than_its_ceiling(create, tenant, site, mayfly):
    usual, granted, beyond = (f"{name}.{site.domain}" for name in ("usual", "granted", "beyond"))
    owner = tenant()
    with pytest.raises(SandboxException, match="egress"):
        create(api_key=owner.api_key, network={"allow_out": [granted], "deny_out": [ALL_TRAFFIC]})

    owner.grant("egress", "--allow", f"{usual},{granted}", "--default", usual)
    with pytest.raises(SandboxException, match=beyond):
        create(api_key=owner.api_key, network={"allow_out": [beyond], "deny_out": [ALL_TRAFFIC]})
    sandbox = create(api_key=owner.api_key, allow_internet_access=True)
    assert reaches(sandbox, usual) and not reaches(sandbox, granted)
    with pytest.raises(SandboxException, match=beyond):
        sandbox.update_network({"allow_out": [beyond], "deny_out": [ALL_TRAFFIC]})
    assert not reaches(sandbox, beyond)
    assert len(json.loads(mayfly("sandbox", "list", "--json", key=owner.key))) == 1
