"""Template builds and tags."""

import e2b
import pytest
from e2b import Template

import images
from building import build
from harness import eventually, sh


def with_file(folder, text):
    (folder / "version").write_text(text)
    return Template(file_context_path=folder).from_base_image().copy("version", "/version")


def test_a_build_runs_its_steps_and_keeps_its_start_command_warm(tmp_path, create):
    (tmp_path / "site/below").mkdir(parents=True)
    (tmp_path / "site/below/page").write_text("hello")
    template = (
        Template(file_context_path=tmp_path)
        .from_base_image()
        .set_envs({"PLAIN": "a 'b' \"c\""})
        .set_workdir("/home/user/app")
        .copy("site", "site")
        .run_cmd('echo "$(whoami) $PLAIN" > site/made; echo step-$((6 * 7))')
        .set_start_cmd("python -m http.server -d site 8000", e2b.wait_for_port(8000))
    )
    assert sum("step-42" in line for line in build(template, "site", memory_mb=384)) == 1
    assert Template.exists("site")
    sandbox = create("site")
    assert sandbox.get_info().memory_mb == 384
    assert sh(sandbox, "curl -fsS localhost:8000/below/page localhost:8000/made") == "hellouser a 'b' \"c\""
    assert sh(sandbox, "pwd") == "/home/user/app"
    assert Template.delete("site")
    assert not Template.exists("site")


def test_sizes_are_given_to_a_build_and_to_a_connect(create):
    with pytest.raises(e2b.BuildException, match="maxMemoryMB"):
        build(Template().from_base_image(), "sized", memory_mb=1024, max_memory_mb=512)
    roomy = Template().from_base_image().run_cmd("test $(df -m --output=avail / | tail -n 1) -gt 50000")
    build(roomy, "sized", max_cpu_count=2, max_memory_mb=1024, min_free_disk_mb=10_000)
    sandbox = create("sized")
    assert int(sh(sandbox, "df -m --output=avail / | tail -n 1")) >= 10_000
    sandbox.pause()
    with pytest.raises(e2b.SandboxException, match="reboot"):
        sandbox.connect(on_resume={"action": "restore", "memory_mb": 768})
    sandbox.connect(on_resume={"action": "reboot", "memory_mb": 768, "cpu_count": 2})
    assert (sandbox.get_info().memory_mb, sh(sandbox, "nproc")) == (768, "2")
    assert Template.delete("sized")


def test_tags_name_builds(tmp_path, create):
    build(with_file(tmp_path, "one"), "tagged:v1")
    build(with_file(tmp_path, "two"), "tagged", tags=["v2", "default"])
    Template.assign_tags("tagged:v1", "stable")
    Template.remove_tags("tagged", "v1")
    assert {tag.tag for tag in Template.get_tags("tagged")} == {"default", "stable", "v2"}
    assert [create(name).files.read("/version") for name in ["tagged:stable", "tagged"]] == ["one", "two"]
    with pytest.raises(e2b.SandboxException, match="404"):
        create("tagged:v1")
    assert Template.delete("tagged")


def test_a_failed_step_fails_the_build_and_leaves_no_template(create):
    with pytest.raises(e2b.BuildException, match="37"):
        build(Template().from_template("base").run_cmd("exit $((30 + 7))"), "broken")
    with pytest.raises(e2b.SandboxException, match="404"):
        create("broken")


def test_a_link_in_an_upload_does_not_read_the_host(tmp_path, create):
    (tmp_path / "private").write_text("of the host")
    (tmp_path / "context").mkdir()
    (tmp_path / "context/link").symlink_to(tmp_path / "private")
    template = Template(file_context_path=tmp_path / "context").from_base_image()
    build(template.copy(".", "/copied/", resolve_symlinks=False), "linked")
    assert sh(create("linked"), "cat /copied/link 2>/dev/null || readlink /copied/link") == str(
        tmp_path / "private"
    )
    assert Template.delete("linked")


@pytest.mark.parametrize("name", ["link/made/file", "../../made/file"])
def test_an_upload_makes_no_folder_outside_its_context(server, tmp_path, name):
    packed = images.layer({"link": images.Link(str(tmp_path)), name: b"text"})
    requested = server.api("POST", "/v3/templates", {"name": "escaping"}).json()
    route = f"/templates/escaping/builds/{requested['buildID']}"
    assert (
        server.request(
            "PUT", server.api("GET", "/templates/escaping/files/a").json()["url"], {}, packed
        ).status
        == 200
    )
    step = {"type": "COPY", "args": [".", "/copied"], "filesHash": "a"}
    assert server.api("POST", f"/v2{route}", {"fromTemplate": "base", "steps": [step]}).status == 202
    reason = eventually(
        "the build's failure", lambda: server.api("GET", f"{route}/status").json().get("reason")
    )
    assert name in reason["message"]
    assert [*tmp_path.iterdir(), *server.home.path.rglob("made")] == []
