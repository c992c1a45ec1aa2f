"""E2B's template API. Docker Hub is a local registry, with a stand-in for `ubuntu:22.04`."""

import pytest
from e2b import BuildException, Sandbox, Template, wait_for_file, wait_for_timeout
from e2b.exceptions import SandboxException

SIZE = {"cpu_count": 1, "memory_mb": 256}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    context = tmp_path_factory.mktemp("context")
    (context / "site/deep").mkdir(parents=True)
    for name in ["site/index.html", "site/deep/page.html", "site/notes.md", "tool"]:
        (context / name).write_text(name)
    (context / "site/link.html").symlink_to("index.html")
    template = (
        Template(file_context_path=context)
        .from_image("ubuntu:22.04")
        .copy("site/**/*.html", "www")
        .copy("tool", "/opt/bin/", user="root", mode=0o750)
        .set_envs({"PATH": "/opt/bin:$PATH", "PRICE": "$(5)"})
        .set_user("service")
        .set_workdir("/srv/app")
        .run_cmd("echo made by $(whoami) with $FROM_IMAGE in ${PATH%%:*} | tee made")
        .set_user("user")
        .set_start_cmd("httpd -p 8080 -h ~/www; echo $PRICE > /tmp/up", wait_for_file("/tmp/up"))
    )
    logs = []
    info = Template.build(template, "app:v1", tags=["default"], on_build_logs=logs.append, **SIZE)
    assert any("made by service with yes in /opt/bin" in entry.message for entry in logs)
    return template, info


def test_a_sandbox_has_the_steps_and_the_running_start_command(app, create):
    run = create("app").commands.run
    script = """
        wget -qO- http://127.0.0.1:8080/deep/page.html; echo
        echo $(whoami) $PWD $FROM_IMAGE ${PRICE-unset} $(cat /tmp/up)
        echo $(stat -c %U:%a /opt/bin/tool) $(stat -c %U . ~/www/index.html ~/.bashrc)
        echo $(ls ~/www) $(readlink ~/www/link.html)
    """
    assert run(script).stdout.splitlines() == [
        "site/deep/page.html",
        "user /srv/app yes unset $(5)",
        "root:750 service user user",
        "deep index.html link.html index.html",
    ]


def test_the_user_has_sudo_and_others_do_not(app, create):
    run = create("app").commands.run
    script = """
        sudo id -u; sudo -u service whoami; export A=1
        sudo sh -c 'echo $HOME $SUDO_USER $A'; sudo -E B=2 sh -c 'echo $A $B'
        sudo sh -c 'exit 7'; echo $?
    """
    assert run(script).stdout.splitlines() == ["0", "service", "/root user", "1 2", "7"]
    assert run("/usr/bin/sudo true; echo $?", user="service").stdout == "126\n"


def test_tags_move_and_an_identical_build_takes_no_steps(app, create):
    template, first = app
    logs = []
    second = Template.build(template, "app", on_build_logs=logs.append, **SIZE)
    assert not any("made by service" in entry.message for entry in logs)
    assert Template.assign_tags("app:v1", ["Stable"]).tags == ["stable"]
    Template.remove_tags("app", "v1")
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("app")}
    assert tags == {"default": second.build_id, "stable": first.build_id}

    Template.remove_tags("app", "stable")
    assert create(f"app:{first.build_id}").is_running()
    assert [build.build_id for build in Template.list_builds("app").next_items()] == [
        second.build_id,
        first.build_id,
    ]
    assert Template.get_info("app").template_id == first.template_id
    pages = Template.list(limit=1)
    names = [pages.next_items()[0].names for _ in range(2)]
    assert (names[0], pages.has_next) == (["default/app"], False)
    assert names[1] in (["default/tiny"], ["default/base"])


def test_a_failure_says_why_and_makes_no_template(app):
    base = Template().from_template("app")
    with pytest.raises(BuildException, match=r"exit code 3\nlast words"):
        Template.build(base.run_cmd("echo last words; exit 3"), "broken", **SIZE)
    base = Template().from_image("ubuntu:22.04")
    with pytest.raises(BuildException, match=r"start command ended with exit code 4.*oops"):
        Template.build(
            base.set_start_cmd("echo oops; exit 4", wait_for_timeout(500_000)), "broken", **SIZE
        )
    large = Template().from_image("ubuntu:22.04").set_envs({"A": "a" * 60_000})
    many = large.set_envs({f"B{n}": "$A" for n in range(6000)})
    with pytest.raises(BuildException, match="bytes together"):
        Template.build(many, "broken", **SIZE)
    with pytest.raises(BuildException, match="cannot pull"):
        Template.build(Template().from_image("127.0.0.1:5000/absent"), "broken", **SIZE)
    with pytest.raises(BuildException, match="aws"):
        Template.build(Template().from_aws_registry("a", "b", "c", "d"), "refused", **SIZE)

    assert not Template.exists("broken")
    with pytest.raises(SandboxException, match="does not exist"):
        Sandbox.create("broken")
