import pytest
from support import curl, port_url, serve

pytestmark = [pytest.mark.oldest, pytest.mark.tls]


def test_a_private_port_takes_the_traffic_token_which_the_guest_never_sees(create):
    private = create(network={"allow_public_traffic": False, "mask_request_host": "inner:${PORT}"})
    serve(private, 8000, 49999)
    url, token = port_url(private, 8000), private.traffic_access_token
    assert curl(url)[0] == 403
    assert curl(url, "--header", f"E2B-Traffic-Access-Token: {token}0")[0] == 403
    status, head = curl(f"{url}/path?a=1", "--header", f"E2B-Traffic-Access-Token: {token}")
    assert status == 200 and head.startswith("GET /path?a=1 ") and token not in head
    assert "Host: inner:8000\n" in head

    # It runs no code.
    header = ("--header", f"E2B-Traffic-Access-Token: {token}")
    assert curl(f"{port_url(private, 49999)}/contexts", *header)[0] == 200
    assert curl(f"{port_url(private, 49999)}/execute", *header)[0] in (401, 403)
    assert curl(f"{port_url(private, 49983)}/files?path=/etc/passwd", *header)[0] == 401


def test_by_default_every_port_is_public_but_the_two_that_run_code(sandbox):
    serve(sandbox, 8000, 49999)
    assert curl(port_url(sandbox, 8000))[0] == 200
    status, body = curl(port_url(sandbox, 8001))
    assert status == 502 and "port is not open" in body
    assert curl(f"{port_url(sandbox, 49999)}/execute")[0] in (401, 403)
    assert curl(f"{port_url(sandbox, 49983)}/files?path=/etc/passwd")[0] == 401
