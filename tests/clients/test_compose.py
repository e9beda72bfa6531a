"""What a compose file's keys mean, and how the others are refused."""

import pytest
from inspect_ai.util import ComposeConfig, ComposeService
from support import refused

from stockade import _compose, _compose_yaml
from stockade._build import Build
from stockade._container import ContainerSpec, Healthcheck

FULL = """
version: "3"
x-shared: &shared
  init: true
  stop_grace_period: 1s
services:
  app:
    <<: *shared
    build: {context: sub, dockerfile: Other, args: [A=1, MINE, UNSET], target: last, network: none}
    image: only-a-tag
    user: 1000
    working_dir: /app
    env_file: more.env
    environment: {VERSION: 1.10, ANSWER: no, MODE: 0755, MINE: , SAVED: "${SAVED}", OVER: file, TEXT: é$$}
    entrypoint: []
    command: sh -c 'sleep 1'
    healthcheck: {test: exit 0, interval: 1m30s, timeout: 500ms, retries: 2}
    mem_limit: 0.5gb
    pids_limit: -1
    deploy: {resources: {limits: {cpus: 1.5}, reservations: {memory: 1g}}}
    network_mode: none
    privileged: false
    restart: no
    x-default: true
"""


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_each_key_is_read(encoding, newline, tmp_path, monkeypatch):
    monkeypatch.setenv("MINE", "mine")
    files = {"compose.yaml": FULL, ".env": "SAVED=saved\nMINE=old\n", "more.env": "MORE='a b'\nOVER=env\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding, newline=newline)
    context, args = tmp_path / "sub", (("A", "1"), ("MINE", "mine"))
    assert _compose.from_file(tmp_path / "compose.yaml", {}) == ContainerSpec(
        image=Build(context, context / "Other", args, "last", has_network=False),
        user="1000",
        working_dir="/app",
        env={"VERSION": "1.10", "ANSWER": "no", "MODE": "0755", "MINE": "mine", "SAVED": "saved"}
        | {"MORE": "a b", "OVER": "file", "TEXT": "é$"},
        entrypoint=[],
        command=["sh", "-c", "sleep 1"],
        healthcheck=Healthcheck(
            command=["/bin/sh", "-c", "exit 0"], interval=90, timeout=0.5, retries=2, start_period=0
        ),
        limits={"memory": f"{512 << 20}B", "cpus": 1.5},
    )


def test_a_service_has_the_network_unless_it_says_none():
    config = ComposeConfig(services={"default": ComposeService(image="oci:/a", cpus=2, init=True)})
    spec = _compose.from_data(config.model_dump(exclude_none=True))
    assert spec == ContainerSpec(image="oci:/a", limits={"cpus": 2}, allow_hosts=("*",))


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("privileged: true", "services.app.privileged is not supported"),
        ("cap_add: [SYS_ADMIN], volumes: ['.:/host']", "capability; services.app.volumes is not"),
        ("cap_drop: [ALL]", "services.app.cap_drop is not"),
        ("ports: [80]", "services.app.ports is not"),
        ("imgae: a", "services.app.imgae is not"),
        ("network_mode: host", "network_mode: 'host' is not supported. Give none or bridge"),
        ("security_opt: [seccomp=unconfined]", "security_opt: 'seccomp=unconfined' is not supported"),
        ("deploy: {resources: {reservations: {devices: [{count: 1}]}}}", "reservations.devices is not"),
        ("deploy: {replicas: 2}", "deploy.replicas is not"),
        ("build: {ssh: [default]}", "build.ssh is not"),
        ("build: 'https://git.invalid/a'", "build.context: 'https://git.invalid/a' is not a local folder"),
        ("platform: linux/s390x", "platform: 'linux/s390x' is not this host's"),
        ("x-local: true", "Docker's own store"),
        ("pull_policy: never", "Docker's own store"),
        ("mem_limit: lots", "mem_limit: 'lots' is not a size"),
        ("cpus: nan", "cpus: 'nan' is not a number"),
        ("working_dir: app", "working_dir: 'app' is not an absolute path"),
        ("healthcheck: {test: [true]}", "healthcheck.test: 'true' is not supported"),
        ("healthcheck: {interval: 5}", "healthcheck.interval: '5' is not a time"),
        ('command: "echo \'"', "command: No closing quotation"),
        ("environment: {A: [1]}", "environment: give a text"),
        ("env_file: missing", "missing': No such file"),
        ("user: '${NOT_SET:?name one}'", "NOT_SET is required: name one"),
        ("user: '${1}'", "is not a variable"),
        ("user: '${A:-'", "no closing brace"),
        ("image: ''", "services.app: give an image or a build"),
        ("}, db: {image: b", "exactly one service, and this has app, db"),
        ("user: [", "it is not YAML"),
        pytest.param("user: " + "[" * 600, "nested too deeply", id="deep"),
        pytest.param("#" * (1 << 20), "over the limit", id="large"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(keys, said, tmp_path):
    (path := tmp_path / "compose.yaml").write_text(f"services: {{app: {{image: a, {keys}}}}}")
    error = refused(lambda: _compose.from_file(path, {}))
    assert error.code == "invalid_request" and str(error).startswith(f"{path}: ") and said in str(error)


@pytest.mark.parametrize(
    ("text", "filled"),
    [
        ("$A ${A}x $$A $ $1 $NONE.", "a ax $A $ $1 ."),
        ("${EMPTY-d}|${EMPTY:-d}|${NONE-d}|${A:-d}", "|d|d|a"),
        ("${EMPTY+o}|${EMPTY:+o}|${A:+o}|${NONE+o}", "o||o|"),
        ("${NONE:-${OTHER:-$A}!}|${A:?why}|$DOLLAR", "a!|a|$A"),
    ],
)
def test_variables(text, filled):
    assert _compose_yaml.interpolate(text, {"A": "a", "EMPTY": "", "DOLLAR": "$A"}) == filled
