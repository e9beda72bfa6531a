"""For schemathesis: real ids, and the only reasons for which a request that fits the schema may get a 400."""

import functools
import os
import re

import httpx
import schemathesis
from schemathesis.openapi.checks import UseAfterFree

# What a request may ask for depends on its key's policies and on its sandbox, and the document is public.
POLICY = r"policy: |limits\.[\w.]+: |compile_args: "
# A schema cannot compare two fields, or count how far a path climbs.
SPELLING = r"entry: it is not the path of one|files: .* leads out of the workspace|files: .* have one path"
# Packages go with a language and with a new sandbox.
PACKAGES = r"packages: a sandbox gets them|language: it is missing"
# A user goes with an image. The fuzzer's tenant may name none, so no request leaves this host.
IMAGE = r"image: |user: |allow_root: "
# Nor does it know which programs and folders a sandbox has.
JOB = rf"{POLICY}|{IMAGE}|{SPELLING}|command: cannot run|cwd: cannot enter|files: cannot (write|make|create)"
# JSON Schema takes 1.0 for an integer.
FLOAT = r"[\w.]+: invalid type: floating point"
# A case, a checker and an interactor are refused for a job's reasons, and for fields that cannot go together.
JUDGE = (
    rf"(cases\[\d+\]\.|checker\.|interactor\.)?({JOB}|(stdin|expected)_blob: )"
    r"|(checker|interactor)\.\w+: a \w+ has none of its own"
)
REASONS = {
    "run": JOB,
    "judge": JUDGE,
    "submit_job": rf"run\.({JOB})|judge\.({JUDGE})|Idempotency-Key: ",
    "exec": rf"{JOB}|{PACKAGES}",
    "start_process": rf"{JOB}|{PACKAGES}|{FLOAT}",
    "signal_process": FLOAT,
    "run_cell": r"timeout: |cwd: cannot enter",
    "run_in_shell": r"timeout: |cwd: cannot enter",
    # A pattern cannot compare times.
    "get_process": r"wait: ",
    "get_job": r"wait: ",
    "read_output": r"wait: ",
    "create_address": rf"expires_in: |{FLOAT}",
    "create_sandbox": rf"{POLICY}|{PACKAGES}|{IMAGE}",
    "pull_image": rf"{POLICY}|image: ",
    "remove_image": r"image: ",
    # A diff counts its own lines, so no pattern describes one.
    "apply_patch": r"body: .*patch failed",
    # Nor does one describe an archive.
    "write_archive": r"body: ",
    # OpenAPI cannot describe a WebSocket.
    "attach": r"Upgrade: ",
    "tunnel": r"Upgrade: ",
    # Piston gives a 400 for a version that it lacks, and for a limit over its own.
    "piston_execute": r"(?s).* runtime is unknown\. This host has|(run|compile)_\w+: |files: ",
}


@schemathesis.check
def refused_for_a_known_reason(ctx, response, case):
    if response.status_code == 400 and case.meta and case.meta.generation.mode.is_positive:
        body = response.json()
        message = body.get("error", body)["message"]
        reason = REASONS.get(case.operation.definition.raw["operationId"])
        assert reason and re.match(reason, message), f"A valid request was refused: {message}"


@schemathesis.hook
def filter_failure(ctx, failure, case, response):
    """DELETE stops a process or a stored job, whose result stays."""
    return not (isinstance(failure, UseAfterFree) and re.search("/(processes|jobs)/", failure.free))


@functools.cache
def real_id(url, method, path):
    """Each operation has its own, so that none deletes another's."""
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {os.environ['KEY']}"}) as client:
        if path.startswith("/v1/blobs"):
            return client.post("/v1/blobs", content=method).json()["id"]
        if path.startswith("/v1/jobs"):
            return client.post("/v1/jobs", json={"run": {"command": ["echo"]}}).json()["id"]
        sandbox = client.post("/v1/sandboxes").json()["id"]
        client.put(f"/v1/sandboxes/{sandbox}/files?path=notes.txt", content="notes").raise_for_status()
        if "{process}" in path:
            # It ends at once, so that no request waits for it.
            client.post(f"/v1/sandboxes/{sandbox}/processes", json={"command": ["echo"]}).raise_for_status()
        if path.startswith("/v1/snapshots"):
            return client.post(f"/v1/sandboxes/{sandbox}/snapshots").json()["id"]
        return sandbox


@schemathesis.hook
def before_call(ctx, case, kwargs):
    """The stateful phase gets its ids from the document's links, and an id that is wrong on purpose stays."""
    if "{id}" in case.path and case.meta and case.meta.phase.name.value != "stateful":
        path = case.meta.components.get("path")
        if not path or path.mode.is_positive:
            case.path_parameters = {"id": real_id(os.environ["URL"], case.method, case.path)}
            if "{process}" in case.path:
                case.path_parameters["process"] = "p1"
