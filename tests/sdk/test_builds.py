"""What an SDK's steps mean: the same as in E2B's builder. Every image and package comes from loopback."""

import functools
import http.server
import os
import shutil
import tarfile
from pathlib import Path

import e2b
import e2b_code_interpreter
import pytest
from e2b import Template

import images
from building import build
from harness import DEADLINE, WORK, check_output, serving, sh

# As Debian's files do, these reset PATH and then add the user's own folder.
PROFILES = {
    "etc/profile": b'PATH=/usr/bin:/bin\nfor file in /etc/profile.d/*.sh; do . "$file"; done\n',
    "etc/skel/.profile": b"PATH=$HOME/.local/bin:$PATH\n",
}
DROP_VARIABLES = "[e2b]\ndrop_build_variables = true\n"


@pytest.fixture(autouse=True)
def configure(home, registry):
    """Takes the lines of [egress], and further tables."""

    def configure(text=""):
        home.configure(f"{text}\n[storage]\nauto_init = false\n{registry.config}")

    configure()
    yield configure
    home.configure("")


@pytest.fixture(scope="module")
def tiny(registry):
    """An image with bash and no package manager, whose USER and WORKDIR must not count."""
    files = images.busybox() | images.programs("bash") | PROFILES
    registry.push("tiny:1", files, Env=["OF_IMAGE=image"], User="nobody", WorkingDir="/of-image")
    return "example.com/tiny:1"


def test_steps_have_a_login_bash_and_each_users_home(tiny, create):
    report = 'if [[ -d /tmp ]]; then echo "$(whoami) $PWD $(own-tool) $(other-tool)"; else echo sh; fi'
    template = (
        Template()
        .from_image(tiny)
        .set_envs({"PATH": "/opt/bin:$PATH", "TEXT": r"$OF_IMAGE $HOME a\\b \$C $(d)"})
        .run_cmd("mkdir -p /opt/bin; echo echo other >/opt/bin/other-tool; chmod +x /opt/bin/*", user="root")
        .run_cmd("pwd >/tmp/root; echo FROM_RC=rc >>~/.bashrc", user="root")
        .run_cmd("mkdir -p .local/bin; echo echo own >.local/bin/own-tool; chmod +x .local/bin/*")
        .run_cmd(f"{report} >/tmp/step")
        .set_start_cmd(f"{report} >/tmp/start", "[[ -s /tmp/start ]]")
    )
    log = build(template, "shell")
    assert any("still lacks: curl git" in line for line in log)
    sandbox = create("shell")
    expected = "user /home/user own other"
    assert sh(sandbox, f"cat /tmp/step /tmp/start; {report}").splitlines() == [expected] * 3
    assert sh(sandbox, 'cat /tmp/root; echo "$PWD $FROM_RC"', user="root") == "/root\n/home/user rc"
    assert sh(sandbox, 'echo "$TEXT"') == r"image /root a\\b $C $(d)"
    assert sh(sandbox, "touch /code/a /usr/local/bin/a /usr/local/lib/a && echo open") == "open"
    assert Template.delete("shell")


def test_a_missing_user_is_made_and_owns_its_folders_and_files(tiny, tmp_path, create):
    for name in ["src/a.py", "src/deep/b.py", "src/deep/c.txt", "one/file", "root/etc/added"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    template = (
        Template(file_context_path=tmp_path)
        .from_image(tiny)
        .set_envs({"WHO": "app", "WHERE": "srv"})
        .set_user("$WHO")
        .set_workdir("$WHERE/site")
        .copy("src/**/*.py", "code")
        .copy("one/file", "renamed", user="root", mode=0o604)
        .copy("one/file", "/home/user/")
        .copy("root", "/")
    )
    build(template, "users")
    sandbox = create("users")
    assert (
        sh(sandbox, 'echo "$(id -un):$(id -gn) $HOME $PWD"; ls -A ~')
        == "app:app /home/app /srv/site\n.profile"
    )
    listed = sh(sandbox, "find /srv /home/user/file /etc/added -exec stat -c '%n %U %a' {} + | sort")
    assert listed.splitlines() == [
        "/etc/added app 644",
        "/home/user/file user 644",
        "/srv app 755",
        "/srv/site app 755",
        "/srv/site/code app 755",
        "/srv/site/code/a.py app 644",
        "/srv/site/code/deep app 755",
        "/srv/site/code/deep/b.py app 644",
        "/srv/site/renamed root 604",
    ]
    assert sh(sandbox, "stat -c %U /etc") == "root"
    assert Template.delete("users")
    with pytest.raises(e2b.BuildException, match="can't name a user"):
        build(Template().from_image(tiny).set_user("two words"), "users")


def test_a_rebuild_under_its_images_name_starts_from_the_image(registry, create):
    registry.push("library/twin:latest", images.busybox() | {"twin": None})
    template = Template().from_image("twin").run_cmd("mkdir app").set_workdir("app")
    template = template.run_cmd("pwd >where", user="root")
    build(template, "twin")
    assert any("RUN mkdir app (cached)" in line for line in build(template, "twin"))
    assert create("twin").files.read("app/where") == "/home/user/app\n"
    assert Template.delete("twin")


def test_an_image_with_no_bash_still_builds(registry, tmp_path, create):
    registry.push("bare:1", images.busybox())
    (tmp_path / "given").write_text("given\n")
    template = (
        Template(file_context_path=tmp_path)
        .from_image("example.com/bare:1")
        .copy("given", "given")
        .run_cmd("cp given made", user="root")
        .set_start_cmd("whoami >>made; touch started", e2b.wait_for_file("started"))
    )
    assert any("still lacks: bash" in line for line in build(template, "bare"))
    assert create("bare").files.read("made") == "given\nuser\n"
    assert Template.delete("bare")


@pytest.mark.parametrize("drops", [False, True], ids=["kept", "dropped"])
def test_a_child_inherits_the_start_command_and_the_builds_variables(tiny, configure, create, drops):
    configure(DROP_VARIABLES if drops else "")
    report = 'echo "$(whoami) $PWD [$OF_IMAGE] [$AN_ARG] [$OF_CHILD]"'
    parent = Template().from_dockerfile(f"FROM {tiny}\nARG AN_ARG=arg\nUSER root\nWORKDIR /parent")
    build(parent.set_start_cmd(f"{report} >/tmp/start; exec sleep 9999", "[[ -s /tmp/start ]]"), "parent:v1")
    child = Template().from_template("parent:v1").set_envs({"OF_CHILD": "child"})
    build(child.run_cmd(f"{report} >/tmp/step"), "child")
    sandbox = create("child")
    assert sh(sandbox, f"cat /tmp/step /tmp/start; {report}; pidof sleep | wc -w").splitlines() == [
        "user /parent [image] [arg] [child]",
        "root /parent [image] [arg] []" if drops else "root /parent [image] [arg] [child]",
        "user /parent [] [] []" if drops else "user /parent [image] [arg] [child]",
        "1",
    ]
    build(Template().from_template("child").set_start_cmd("touch /tmp/own", "[[ -e /tmp/own ]]"), "child")
    assert sh(create("child"), "ls /tmp; pidof sleep | wc -w").split() == ["own", "step", "0"]
    assert Template.delete("parent")
    assert Template.delete("child")


def test_a_child_of_the_code_interpreter_has_its_server():
    child = Template().from_template("code-interpreter-v1").set_envs({"OF_CHILD": "child"})
    module = "$(python -c 'import site; print(site.getsitepackages()[0])')/added.py"
    build(child.run_cmd(f"echo 'answer = 42' >{module}"), "analyst")
    with e2b_code_interpreter.Sandbox.create("analyst", timeout=DEADLINE) as sandbox:
        assert sandbox.get_info().memory_mb == 1024
        code = "import added, os; added.answer, os.environ['OF_CHILD'], os.getuid()"
        assert sandbox.run_code(code, timeout=DEADLINE).text == "(42, 'child', 0)"
    assert Template.delete("analyst")


def test_a_child_of_docker_has_its_daemon_and_its_size(create):
    start = "docker volume create early && touch /tmp/started"
    build(Template().from_template("docker").set_start_cmd(start, e2b.wait_for_file("/tmp/started")), "dind")
    sandbox = create("dind")
    assert sandbox.get_info().memory_mb == 2048
    assert int(sh(sandbox, "df -m --output=avail / | tail -n 1")) > 30_000
    sandbox.pause(keep_memory=False)
    sandbox.connect(timeout=DEADLINE, request_timeout=DEADLINE)
    assert sh(sandbox, "whoami; until docker volume ls -q; do sleep 1; done") == "user\nearly"
    assert Template.delete("dind")


def test_force_runs_a_step_and_the_later_ones_again(tiny):
    def ran(force):
        template = Template().from_image(tiny).run_cmd("echo ran-$((1))")
        template = (template.skip_cache() if force else template).run_cmd("echo ran-$((2))")
        log = build(template.run_cmd("echo ran-$((3))"), "forced")
        return [step for step in [1, 2, 3] if any(f"ran-{step}" in line for line in log)]

    assert [ran(False), ran(True), ran(False)] == [[1, 2, 3], [2, 3], []]
    assert Template.delete("forced")


@pytest.fixture
def slim(registry, tmp_path):
    """Pushes a slim Debian, and gives the URL of its apt archive, a git repository and an npm package."""
    made = WORK / "slim-debian"
    if not made.exists():
        check_output(Path(__file__).with_name("slim_debian.sh"), made)
    served = shutil.copytree(made / "archive", tmp_path / "served", copy_function=os.symlink)
    package = tmp_path / "package"
    package.mkdir()
    (package / "package.json").write_text('{"name": "greet", "version": "1.0.0", "bin": "greet.js"}')
    (package / "greet.js").write_text('#!/usr/bin/env node\nconsole.log("hello")\n')
    with tarfile.open(served / "greet.tgz", "w:gz") as tar:
        tar.add(package, "package")
    commit = "git -c user.name=test -c user.email=test@example.com commit -qm first"
    check_output("sh", "-ec", f"git init -q; git add .; {commit}; git update-server-info", cwd=package)
    (served / "greet.git").symlink_to(package / ".git")
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), files)) as port:
        url = f"http://archive.test:{port}"
        sources = {"etc/apt/sources.list": f"deb [trusted=yes] {url} ./\n".encode()}
        registry.push("slim:1", (made / "root.tar").read_bytes(), sources, Env=[f"npm_config_registry={url}"])
        yield url


def test_a_slim_image_gets_its_tools_once_it_has_a_network(slim, configure, create):
    log = build(Template().from_image("example.com/slim:1"), "slim")
    assert any("no tools could be installed, so the image still lacks: curl git" in line for line in log)
    assert sh(create("slim"), "whoami; command -v git sudo || true") == "user"

    configure('hosts = { "archive.test" = "127.0.0.1" }\nprofiles = { e2b-builds = ["archive.test:*"] }')
    server = "node -e 'require(\"net\").createServer().listen(8000)'"
    template = (
        Template()
        .from_image("example.com/slim:1")
        .git_clone(f"{slim}/greet.git")
        .run_cmd("sudo touch /by-sudo")
        .set_start_cmd(server, e2b.wait_for_port(8000))
    )
    assert any("have no package for: curl jq" in line for line in build(template, "slim"))
    sandbox = create("slim", network={"allow_out": ["archive.test"]})
    assert sh(sandbox, "stat -c %U greet/greet.js /by-sudo; sudo whoami").split() == ["user", "root", "root"]
    assert ":8000" in sh(sandbox, "ss -Htln")
    assert sh(sandbox, f"npm i -g --silent --no-audit {slim}/greet.tgz && greet && which greet").split() == [
        "hello",
        "/usr/local/bin/greet",
    ]
    assert Template.delete("slim")
