"""Template.build. Most of it starts from a tiny image, since copying `base` is slow under emulation."""

import json
import os
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import BuildException, SandboxException, Template, wait_for_port
from registry import LOGIN, Registry
from support import curl, eventually, output

SMALL = {"cpu_count": 1, "memory_mb": 256}


@pytest.fixture(scope="module")
def registry():
    with Registry() as registry:
        yield registry


@pytest.fixture(scope="module")
def owner(tenant, registry):
    owner = tenant()
    owner.grant("egress", "--allow", registry.host)
    return owner


@pytest.fixture
def as_owner(owner, monkeypatch):
    monkeypatch.setenv("E2B_API_KEY", owner.api_key)


@pytest.fixture
def image(as_owner, registry, tmp_path):
    return lambda: Template(file_context_path=tmp_path).from_image(f"{registry.host}/tiny", **LOGIN)


def build(template, name, **options):
    """Returns the lines of its log."""
    lines = []
    Template.build(template, name, on_build_logs=lambda entry: lines.append(entry.message), **SMALL | options)
    return lines


def refusal(template, **options):
    name = f"never-{uuid.uuid4().hex}"
    with pytest.raises(BuildException) as refused:
        build(template, name, **options)
    assert not Template.exists(name, api_key=options.get("api_key"))
    return str(refused.value)


def unique_run(label):
    return f"read id </proc/sys/kernel/random/uuid; echo $id >{label}; echo ran-{label}"


def ran(lines):
    return [line.removeprefix("ran-") for line in lines if line.startswith("ran-")]


@pytest.mark.oldest
def test_every_kind_of_step_shapes_the_sandbox(image, tmp_path, create):
    (tmp_path / "site/deep").mkdir(parents=True)
    (tmp_path / "site/index.html").write_text("served")
    (tmp_path / "site/deep/note.txt").write_text("deep")
    (tmp_path / "site/link").symlink_to("index.html")
    large = os.urandom(5 << 20)
    (tmp_path / "large").write_bytes(large)
    template = (
        image()
        .run_cmd("echo $(id -un) $PWD $FROM_IMAGE >first")
        .run_cmd("echo $(id -un) $PWD >/second", user="root")
        .copy("large", "renamed", mode=0o600)
        .set_envs({"TOP": "/srv", "PATH": "/opt/bin:$PATH", "PRICE": r"a\b \$5"})
        .set_user("app")
        .set_workdir("$TOP/app")
        .copy("site", "www")
        .copy("site/**/*.txt", "/notes/", user="root")
        .set_start_cmd("httpd -f -p 8080 -h www", wait_for_port(8080))
    )
    build(template, "My_App.1")

    sandbox = create("my_app.1")
    info = sandbox.get_info()
    assert (info.cpu_count, info.memory_mb) == (1, 256)
    script = """
        cat /home/user/first /second
        echo $(id -un) $PWD ${PATH%%:*} "$PRICE"
        stat -c '%U:%G %a' /home/user/renamed
        stat -c %U www/link /notes/deep/note.txt
        wget -qO- 127.0.0.1:8080/link"""
    assert output(sandbox, script).splitlines() == [
        "user /home/user kept",
        "root /root",
        r"app /srv/app /opt/bin a\b $5",
        "user:user 600",
        "app",
        "root",
        "served",
    ]
    assert sandbox.files.read("/home/user/renamed", format="bytes", user="root") == large


def test_steps_are_cached_until_their_files_change(image, tmp_path, owner, mayfly):
    def template():
        return image().run_cmd(unique_run("a")).copy("input", "input").run_cmd(unique_run("b"))

    def digests():
        return [row["digest"] for row in json.loads(mayfly("template", "list", "--json", key=owner.key))]

    (tmp_path / "input").write_text("one")
    assert ran(build(template(), "cached")) == ["a", "b"]
    before = digests()
    lines = build(template(), "cached")
    assert ran(lines) == [] and digests() == before
    assert any("Skipping upload" in line for line in lines)
    (tmp_path / "input").write_text("two")
    assert ran(build(template(), "cached")) == ["b"]


@pytest.mark.slow
def test_the_cache_is_skipped_from_a_step_on_or_for_all(image):
    def first():
        return image().run_cmd(unique_run("c"))

    assert ran(build(first().run_cmd(unique_run("d")), "forced")) == ["c", "d"]
    assert ran(build(first().skip_cache().run_cmd(unique_run("d")), "forced")) == ["d"]
    assert ran(build(first().run_cmd(unique_run("d")), "forced", skip_cache=True)) == ["c", "d"]


def test_a_failed_step_is_named_with_its_output_and_logs_resume_at_any_offset(image):
    template = image().run_cmd("echo one; sleep 2; echo the cause >&2; exit 3")
    started = Template.build_in_background(template, "failing", **SMALL)
    assert Template.get_build_status(started).status == "building"
    eventually(lambda: Template.get_build_status(started).status == "error")

    status = Template.get_build_status(started)
    assert status.reason.step == "1"
    assert status.reason.message.endswith("it exited with 3\none\nthe cause")
    assert status.logs[-2:] == ["one", "the cause"]
    for offset in range(len(status.logs) + 2):
        assert Template.get_build_status(started, logs_offset=offset).logs == status.logs[offset:]
    assert not Template.exists("failing")


def test_tags_listings_and_deletion_stay_within_the_tenant(image, create, tenant):
    def tags():
        return {tag.tag: tag.build_id for tag in Template.get_tags("team_app")}

    first = Template.build(image().set_envs({"V": "1"}), "Team_App:v1", tags=["old"], **SMALL)
    child = Template().from_template(f"{first.template_id}:old").set_envs({"V": "${V}2"})
    second = Template.build(child, "team_app", **SMALL)
    assert Template.assign_tags("team_app", "stable").build_id == second.build_id
    Template.remove_tags("team_app", "old")
    assert tags() == {"v1": first.build_id, "default": second.build_id, "stable": second.build_id}
    assert output(create("team_app:stable"), "echo $V $(id -un) $PWD") == "12 user /home/user"

    Template.assign_tags("team_app", "v1")
    assert output(create(f"team_app:{first.build_id}"), "echo $V") == "1"
    Template.assign_tags(f"team_app:{first.build_id}", "v1")

    info = Template.get_info("team_app")
    assert (info.names, info.build_count, info.default_build.memory_mb) == (["team_app"], 2, 256)
    assert [one.tags for one in Template.list_builds("team_app", tags=["v1"]).next_items()] == [["v1"]]
    pages, listed = Template.list(limit=1), []
    while pages.has_next:
        listed += [one.template_id for one in pages.next_items()]
    assert listed.count(first.template_id) == 1

    stranger = {"api_key": tenant().api_key}
    assert not Template.exists("team_app", **stranger) and not Template.delete("team_app", **stranger)
    with pytest.raises(BuildException, match="was not found"):
        Template.get_build_status(first, **stranger)

    assert Template.exists("team_app:v1") and not Template.exists("team_app:old")
    assert Template.delete("team_app") and not Template.exists("team_app")
    with pytest.raises(SandboxException, match="was not found"):
        create(f"team_app:{first.build_id}")


def test_twenty_builds_at_once_all_get_a_turn(image):
    build(image(), "crowd")
    with ThreadPoolExecutor(20) as pool:
        list(pool.map(lambda _: build(image(), "crowd"), range(20)))
    assert Template.exists("crowd")


def test_a_pull_connects_only_within_the_ceiling(tenant, mayfly):
    puller = tenant()

    def pull(host, **login):
        return refusal(Template().from_image(f"{host}/tiny", **login), api_key=puller.api_key)

    with Registry() as granted, Registry() as other:
        by_name = f"localhost:{granted.server_port}"
        assert f"{granted.host} is beyond the ceiling" in pull(granted.host)
        puller.grant("egress", "--allow", "0.0.0.0/0,127.0.0.0/8")
        assert f"{granted.host} is beyond the ceiling" in pull(granted.host)
        assert "localhost leads to a closed address" in pull(by_name)
        assert granted.connections == 0

        puller.grant("egress", "--allow", f"{granted.host},{by_name}")
        assert "401" in pull(by_name)
        assert "401" in pull(granted.host, username="ali", password="guess")
        granted.blobs_at = other.host
        assert f"{other.host} is beyond the ceiling" in pull(granted.host, **LOGIN)
        granted.tokens_at = other.host
        assert f"{other.host} is beyond the ceiling" in pull(granted.host, **LOGIN)
        assert granted.connections > 0 and other.connections == 0
        audit = mayfly("audit", key=puller.key)
        assert f"pull-image  ({granted.host}/tiny:latest)" in audit
        assert f"pull-from  ({granted.host})" in audit and f"pull-refused  ({other.host})" in audit


def test_what_is_not_supported_or_granted_is_named(image, tmp_path, registry, tenant):
    assert "not an image's name" in refusal(Template().from_image(str(tmp_path)))
    assert "there is no template" in refusal(Template().from_template("missing"))
    assert '"aws"' in refusal(Template().from_aws_registry(f"{registry.host}/tiny", "id", "key", "region"))
    assert "maxCpuCount" in refusal(image(), max_cpu_count=4)
    assert "does not support `#`" in refusal(image().set_envs({"A": "${PATH##*:}"}))
    assert "1024 times" in refusal(image().set_envs({"A": "$B" * 1025}))
    assert "CPUs must be" in refusal(image(), cpu_count=1000)
    with pytest.raises(BuildException, match="built into every worker"):
        build(image(), "base")
    plain = tenant(root=False)
    plain.grant("egress", "--allow", registry.host)
    before = registry.connections
    assert "the root profile needs a grant" in refusal(image(), api_key=plain.api_key)
    assert registry.connections == before


def test_an_upload_url_serves_one_hash_while_its_key_lives(tenant, mayfly):
    uploader, links = tenant(), f"{os.environ['E2B_API_URL']}/templates/any/files"

    def link(files_hash):
        return json.loads(curl(f"{links}/{files_hash}", "-H", f"X-API-Key: {uploader.api_key}")[1])

    def put(url, *options):
        return curl(url, "-X", "PUT", "--data", "archive", *options)[0]

    url = link("aaaa")["url"]
    assert put(url.split("?")[0]) == put(url.replace("/aaaa?", "/bbbb?")) == 401
    assert put(url, "-H", f"Content-Length: {2 << 30}") == 413
    assert not link("aaaa")["present"]
    assert put(url) == 200
    assert link("aaaa")["present"] and not link("bbbb")["present"]
    [key] = json.loads(mayfly("tenant", "key", "list", uploader.name, "--json"))
    mayfly("tenant", "key", "revoke", key["id"])
    assert put(url) == 401


@pytest.mark.slow
def test_a_dockerfile_on_e2bs_base_image_has_sudo_and_keeps_its_path(as_owner, create):
    dockerfile = "FROM e2bdev/base\nENV PATH=/opt/bin:$PATH\nRUN touch /home/user/by-root\n"
    build(Template().from_dockerfile(dockerfile), "on-base", memory_mb=512)
    script = "echo $(whoami) $PWD $(sudo whoami) $(stat -c %U by-root) ${PATH%%:*}; touch /usr/local/bin/a"
    assert output(create("on-base"), script) == "user /home/user root user /opt/bin"


@pytest.mark.slow
def test_a_build_that_falls_silent_becomes_an_error(image, owner, mayfly):
    key = mayfly("tenant", "key", "create", owner.name, "--label", "doomed").strip()
    template = image().run_cmd("echo begun; sleep 1000")
    started = Template.build_in_background(template, "lost", api_key=f"e2b_{key.encode().hex()}", **SMALL)
    eventually(lambda: "begun" in Template.get_build_status(started).logs)
    keys = json.loads(mayfly("tenant", "key", "list", owner.name, "--json"))
    mayfly("tenant", "key", "revoke", next(key["id"] for key in keys if key["label"] == "doomed"))
    reason = eventually(lambda: Template.get_build_status(started).reason, seconds=180)
    assert "the build was lost" in reason.message
