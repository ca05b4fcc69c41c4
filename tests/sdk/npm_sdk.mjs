// The npm SDK's part of the lane. test_examples.py runs it.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { CommandExitError, FileNotFoundError, Sandbox, Secret, Template } from "e2b";

const sandbox = await Sandbox.create({ timeoutMs: 1_800_000, metadata: { client: "npm" } });
after(() => sandbox.kill());

test("commands", async () => {
  const failure = await sandbox.commands.run("echo out; echo err >&2; exit 7").catch((error) => error);
  assert(failure instanceof CommandExitError);
  assert.deepEqual([failure.stdout, failure.stderr, failure.exitCode], ["out\n", "err\n", 7]);

  const reader = await sandbox.commands.run("head -n 1", { background: true, stdin: true });
  await sandbox.commands.sendStdin(reader.pid, "line\n");
  assert.equal((await reader.wait()).stdout, "line\n");
});

test("terminals", async () => {
  let screen = "";
  const onData = (data) => (screen += Buffer.from(data));
  const terminal = await sandbox.pty.create({ cols: 100, rows: 30, onData });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("stty size; exit\n"));
  await terminal.wait();
  assert.match(screen, /30 100/);
});

test("files and signed URLs", async () => {
  await sandbox.files.write([{ path: "a/one", data: "1" }, { path: "a/two", data: "2" }]);
  assert.deepEqual((await sandbox.files.list("a")).map((entry) => entry.name), ["one", "two"]);
  assert.equal(await (await fetch(await sandbox.downloadUrl("a/two"))).text(), "2");
  await assert.rejects(sandbox.files.read("absent"), FileNotFoundError);
});

test("a streamed watch", async () => {
  await sandbox.files.makeDir("watched");
  let report;
  const first = new Promise((resolve) => (report = resolve));
  const watch = await sandbox.files.watchDir("watched", report);
  await sandbox.commands.run("touch watched/file");
  const { name, type } = await first;
  assert.deepEqual([name, type], ["file", "create"]);
  await watch.stop();
});

test("list, pause, fork and metrics", async () => {
  await sandbox.files.write("kept", "data");
  await sandbox.pause();
  const listed = await Sandbox.list({ query: { metadata: { client: "npm" } } }).nextItems();
  assert.deepEqual(listed.map((info) => [info.sandboxId, info.state]), [[sandbox.sandboxId, "paused"]]);
  await sandbox.connect();
  const [fork] = await sandbox.fork();
  assert.equal(await fork.files.read("kept"), "data");
  assert((await fork.getMetrics())[0].memUsed > 0);
  await fork.kill();
});

test("the other calls in a sandbox", async () => {
  const { commands, files, git, pty } = sandbox;
  const cat = await commands.run("cat", { background: true, stdin: true, timeoutMs: 0 });
  assert((await commands.list()).some((process) => process.pid === cat.pid));
  await cat.disconnect();
  const joined = await commands.connect(cat.pid, { timeoutMs: 0 });
  await commands.sendStdin(cat.pid, "text");
  await commands.closeStdin(cat.pid);
  assert.equal((await joined.wait()).stdout, "text");
  assert.equal(await commands.kill(cat.pid), false);

  const terminal = await pty.create({ cols: 80, rows: 24, onData() {}, timeoutMs: 0 });
  await terminal.disconnect();
  const again = await pty.connect(terminal.pid, { onData() {}, timeoutMs: 0 });
  await pty.resize(terminal.pid, { cols: 90, rows: 20 });
  assert(await pty.kill(terminal.pid));
  await assert.rejects(again.wait(), { error: "signal: killed" });

  await git.init("repository");
  await files.write("old", "12345", { gzip: true });
  await files.rename("old", "repository/new");
  assert.equal((await files.getInfo("repository/new")).size, 5);
  assert.equal((await files.read("repository/new", { format: "bytes" })).length, 5);
  assert.equal((await git.status("repository")).untrackedCount, 1);
  await files.remove("repository");
  assert.equal(await files.exists("repository"), false);
});

test("the other calls of the control plane", async () => {
  await sandbox.setTimeout(1_800_000);
  await sandbox.updateNetwork({ denyOut: ["0.0.0.0/0"] });
  assert.deepEqual([(await sandbox.getInfo()).network.denyOut, await sandbox.isRunning()], [["0.0.0.0/0"], true]);
  const { snapshotId } = await sandbox.createSnapshot();
  assert.deepEqual((await sandbox.listSnapshots().nextItems()).map((row) => row.snapshotId), [snapshotId]);
  assert(await Sandbox.deleteSnapshot(snapshotId));

  await Secret.create("npm", "first-value");
  await Secret.update("npm", "second-value");
  assert.equal((await Secret.getInfo("npm")).version, 2);
  assert((await Secret.list().nextItems()).some((secret) => secret.name === "npm"));
  assert.deepEqual([await Secret.destroy("npm"), await Secret.exists("npm")], [true, false]);
});

test("a template from a Dockerfile", async () => {
  const dockerfile = "FROM e2bdev/base\nCOPY package.json /copied.json\n";
  await Template.build(Template({ fileContextPath: import.meta.dirname }).fromDockerfile(dockerfile), "npm");
  const made = await Sandbox.create("npm");
  assert(JSON.parse(await made.files.read("/copied.json")).dependencies.e2b);
  await made.kill();
  await Template.assignTags("npm", ["a", "b"]);
  await Template.removeTags("npm", "a");
  assert.deepEqual((await Template.getTags("npm")).map((row) => row.tag).sort(), ["b", "default"]);
  assert(await Template.exists("npm"));
});
