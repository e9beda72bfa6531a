// E2B's JavaScript SDKs, unmodified. test_e2b_clients.py starts the service and sets every address.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Sandbox as Interpreter } from "@e2b/code-interpreter";
import { AuthenticationError, CommandExitError, NotFoundError, Sandbox, TimeoutError } from "e2b";

for (const name of ["E2B_API_URL", "E2B_SANDBOX_URL"]) {
  assert.match(process.env[name] ?? "", /^http:\/\/127\.0\.0\.1:/);
}

/** A test that gets a sandbox of its own. */
function inSandbox(name, body, make = () => Sandbox.create()) {
  test(name, { timeout: 120_000 }, async () => {
    const box = await make();
    try {
      await body(box);
    } finally {
      await box.kill();
    }
  });
}

async function until(condition) {
  while (!(await condition())) await sleep(20);
}

async function listed(options) {
  const pages = [];
  for (const paginator = Sandbox.list(options); paginator.hasNext;) {
    pages.push((await paginator.nextItems()).map((info) => info.sandboxId));
  }
  return pages;
}

inSandbox(
  "a sandbox is described, listed, connected to and killed",
  async (box) => {
    const info = await box.getInfo();
    assert.deepEqual([info.templateId, info.state, info.metadata], ["devbox", "running", { "a b": "é&%" }]);
    const other = await Sandbox.create("default");
    assert.deepEqual(await listed({ limit: 1 }), [[other.sandboxId], [box.sandboxId]]);
    assert.deepEqual(await listed({ query: { metadata: { "a b": "é&%" } } }), [[box.sandboxId]]);
    const again = await Sandbox.connect(box.sandboxId);
    assert.equal((await again.commands.run("echo $A $PWD")).stdout, "1 /home/user\n");
    assert.deepEqual([await other.kill(), await other.isRunning()], [true, false]);
    await assert.rejects(Sandbox.connect(other.sandboxId), NotFoundError);
    await assert.rejects(Sandbox.create({ apiKey: "stk_wrong" }), AuthenticationError);
  },
  () => Sandbox.create({ metadata: { "a b": "é&%" }, envs: { A: "1" } }),
);

inSandbox("a sandbox ends at its timeout", async (box) => {
  await box.setTimeout(3_000_000);
  assert.ok((await box.getInfo()).endAt.getTime() > Date.now() + 2_000_000);
  const running = await box.commands.run("sleep 600", { background: true });
  await box.setTimeout(1000);
  await assert.rejects(running.wait(), TimeoutError);
  assert.equal(await box.isRunning(), false);
});

inSandbox("a pause keeps the files, and one that keeps memory is refused", async (box) => {
  await box.files.write("kept", "yes");
  await assert.rejects(box.pause({ keepMemory: true }), /a pause that keeps memory/);
  assert.deepEqual([await box.pause(), await box.pause(), await box.isRunning()], [true, false, false]);
  assert.deepEqual(await listed({ query: { state: ["paused"] } }), [[box.sandboxId]]);
  await box.connect();
  assert.equal(await box.files.read("kept"), "yes");
  await assert.rejects(box.createSnapshot(), /does not support.*snapshots/);
});

inSandbox("a command streams, fails and times out", async (box) => {
  let seen = "";
  const options = { envs: { B: "é" }, cwd: "/tmp", onStdout: (text) => void (seen += text) };
  const done = await box.commands.run("echo $B $PWD; echo err >&2", options);
  assert.deepEqual([done.exitCode, done.stdout, done.stderr, seen], [0, "é /tmp\n", "err\n", "é /tmp\n"]);
  assert.equal((await box.commands.run("head -c 5000000 /dev/zero")).stdout.length, 5_000_000);
  await assert.rejects(
    box.commands.run("exit 3"),
    (it) => it instanceof CommandExitError && it.exitCode === 3,
  );
  await assert.rejects(box.commands.run("sleep 600", { timeoutMs: 500 }), TimeoutError);
  await until(async () => (await box.commands.list()).length === 0);
});

inSandbox("a background command is listed, joined again, given input and killed", async (box) => {
  const first = await box.commands.run("cat", { background: true, stdin: true });
  await first.disconnect();
  const [found] = await box.commands.list();
  assert.deepEqual([found.pid, found.args], [first.pid, ["-l", "-c", "cat"]]);
  const second = await box.commands.connect(first.pid);
  await box.commands.sendStdin(first.pid, "input");
  await box.commands.closeStdin(first.pid);
  assert.equal((await second.wait()).stdout, "input");
  await assert.rejects(box.commands.connect(first.pid), NotFoundError);
  const sleeper = await box.commands.run("sleep 600", { background: true });
  assert.deepEqual([await sleeper.kill(), await sleeper.kill()], [true, false]);
});

inSandbox("a terminal is typed in, resized, joined and killed", async (box) => {
  let seen = "";
  const options = { rows: 10, cols: 50, onData: (data) => void (seen += Buffer.from(data)) };
  const first = await box.pty.create(options);
  await first.disconnect();
  const second = await box.pty.connect(first.pid, options);
  await box.pty.resize(first.pid, { rows: 20, cols: 70 });
  await box.pty.sendInput(first.pid, Buffer.from("stty size; exit\n"));
  await second.wait();
  assert.match(seen, /20 70\r\n/);
  assert.equal(await box.pty.kill((await box.pty.create(options)).pid), true);
});

inSandbox("files are written and read in every form", async (box) => {
  const data = randomBytes(1 << 20);
  for (const options of [{}, { gzip: true }, { useOctetStream: true }]) {
    assert.equal((await box.files.write("new/a é+", new Blob([data]), options)).path, "/home/user/new/a é+");
    assert.deepEqual(Buffer.from(await box.files.read("new/a é+", { format: "bytes" })), data);
  }
  const stream = await box.files.read("new/a é+", { format: "stream" });
  assert.deepEqual(Buffer.from(await new Response(stream).arrayBuffer()), data);
  const names = ["b/c", 'quote"', "empty"];
  const written = await box.files.write(names.map((path) => ({ path, data: path.replace("empty", "") })));
  assert.deepEqual(await Promise.all(written.map((it) => box.files.read(it.path))), ["b/c", 'quote"', ""]);
  await assert.rejects(box.files.read("missing"), NotFoundError);
  const body = new FormData();
  body.append("file", new Blob(["signed"]));
  assert.equal((await fetch(await box.uploadUrl("signed"), { method: "POST", body })).status, 200);
  const url = await box.downloadUrl("signed", { useSignatureExpiration: 60 });
  assert.equal(await (await fetch(url)).text(), "signed");
});

inSandbox("folders are made, listed, moved, removed and watched", async (box) => {
  assert.deepEqual([await box.files.makeDir("top/b"), await box.files.makeDir("top")], [true, false]);
  const events = [];
  const watch = await box.files.watchDir("top", (it) => void events.push(`${it.type} ${it.name}`), {
    recursive: true,
  });
  await box.files.write("top/b/a", "four");
  const info = await box.files.getInfo("top/b/a");
  assert.deepEqual([info.type, info.size, info.owner, info.permissions], ["file", 4, "user", "-rw-r--r--"]);
  const names = (await box.files.list("top", { depth: 2 })).map((it) => it.name);
  assert.deepEqual(names, ["b", "a"]);
  await until(() => events.includes("write b/a"));
  assert.equal((await box.files.rename("top/b/a", "moved")).path, "/home/user/moved");
  await box.files.remove("top/b");
  assert.deepEqual([await box.files.exists("top/b"), await box.files.exists("moved")], [false, true]);
  await until(() => events.includes("remove b"));
  assert.deepEqual(events, ["create b/a", "write b/a", "rename b/a", "remove b"]);
  await watch.stop();
});

inSandbox(
  "cells stream, keep their variables, fail, time out and have rich results",
  async (box) => {
    const seen = [];
    const options = { envs: { E: "5" }, onStdout: (it) => void seen.push(it.line) };
    const first = await box.runCode("import os, time\nx = 6\nprint(os.environ['E'])\nx * 7", options);
    assert.deepEqual([first.text, seen.join(""), first.executionCount], ["42", "5\n", 1]);
    assert.equal((await box.runCode("1 / 0")).error.name, "ZeroDivisionError");
    await assert.rejects(box.runCode("time.sleep(600)", { timeoutMs: 1000 }), TimeoutError);
    assert.equal((await box.runCode("x")).text, "6");
    const plot = await box.runCode("import matplotlib.pyplot as plt\nplt.plot([1, 2]);");
    assert.match(plot.results[0].png, /^iVBORw0KGgo/);
    await assert.rejects(box.runCode("1", { language: "javascript" }), /does not support cells in/);
  },
  () => Interpreter.create("default"),
);

inSandbox(
  "contexts have variables and folders of their own",
  async (box) => {
    const context = await box.createCodeContext({ cwd: "/tmp" });
    const folders = (await box.listCodeContexts()).map((it) => it.cwd);
    assert.deepEqual(folders, ["/home/user", "/tmp"]);
    assert.equal((await box.runCode("import os\nos.getcwd()", { context })).text, "/tmp");
    assert.equal((await box.runCode("os")).error.name, "NameError");
    await box.restartCodeContext(context);
    assert.equal((await box.runCode("os", { context })).error.name, "NameError");
    await box.removeCodeContext(context);
    assert.equal((await box.listCodeContexts()).length, 1);
  },
  () => Interpreter.create(),
);
