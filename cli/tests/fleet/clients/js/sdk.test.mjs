// E2B's JS SDK against a fleet. MAYFLY_TEST_JS is the folder in which this one's packages are installed.
import assert from "node:assert/strict";
import { randomBytes, randomUUID } from "node:crypto";
import { createRequire } from "node:module";
import process from "node:process";
import { after, before, describe, test } from "node:test";

const load = createRequire(`${process.env.MAYFLY_TEST_JS}/`);
const { ALL_TRAFFIC, CommandExitError, FileNotFoundError, Sandbox, Volume } = load("e2b");

// Emulated VMs on a busy machine are slow to start.
const patient = { timeoutMs: 3_600_000, requestTimeoutMs: 300_000 };
const hasInterpreter = "MAYFLY_TEST_INTERPRETER" in process.env;
const hasDomain = !("E2B_API_URL" in process.env);

function sandboxes() {
  const metadata = { job: `a&b=${randomUUID()}` };
  let sandbox;
  before(async () => {
    sandbox = await Sandbox.create({ metadata, envs: { GIVEN: "at creation" }, ...patient });
  });
  after(() => sandbox.kill());

  test("it is listed, described and measured", async () => {
    const listed = await Sandbox.list({ query: { metadata } }).nextItems();
    assert.deepEqual(listed.map((info) => info.sandboxId), [sandbox.sandboxId]);
    await sandbox.setTimeout(1_000_000);
    const { endAt, state } = await sandbox.getInfo();
    assert.equal(state, "running");
    assert.ok(Math.abs(endAt - Date.now() - 1_000_000) < 100_000);
    assert.equal((await sandbox.getMetrics()).at(-1).cpuCount, 1);
  });

  test("a command has its input, outputs and exit code", async () => {
    const script = 'read -r word; echo "$word $GIVEN"; echo oops >&2; exit 3';
    const command = await sandbox.commands.run(script, { background: true, stdin: true });
    await sandbox.commands.sendStdin(command.pid, "né\n");
    const error = await command.wait().catch((error) => error);
    assert.ok(error instanceof CommandExitError, error);
    assert.deepEqual([error.exitCode, error.stdout, error.stderr], [3, "né at creation\n", "oops\n"]);
  });

  test("a terminal takes input and a new size", async () => {
    let shown = "";
    const onData = (data) => (shown += new TextDecoder().decode(data));
    const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData });
    await sandbox.pty.resize(terminal.pid, { cols: 101, rows: 33 });
    await sandbox.pty.sendInput(terminal.pid, new TextEncoder().encode("stty size; exit\n"));
    await terminal.wait();
    assert.match(shown, /33 101/);
  });

  test("files are written, watched, read and signed for", { timeout: 120_000 }, async () => {
    const [data, created] = [new Uint8Array(randomBytes(1 << 20)), Promise.withResolvers()];
    await sandbox.files.makeDir("watched");
    const watcher = await sandbox.files.watchDir("watched", created.resolve);
    await sandbox.files.write("watched/data", data.buffer);
    const { name, type } = await created.promise;
    await watcher.stop();
    assert.deepEqual([name, type], ["data", "create"]);
    assert.deepEqual(await sandbox.files.read("watched/data", { format: "bytes" }), data);
    assert.deepEqual((await sandbox.files.list("watched")).map((entry) => entry.size), [data.length]);
    assert.deepEqual(await (await fetch(await sandbox.downloadUrl("watched/data"))).bytes(), data);
    await assert.rejects(sandbox.files.read("nonesuch"), FileNotFoundError);
  });

  // The fleet with a domain has no mock internet, and a fleet's first save is slow.
  if (hasDomain) {
    test("a host that is asked for leads to the guest's port", async () => {
      const headers = { "E2B-Traffic-Access-Token": sandbox.trafficAccessToken };
      const answer = await fetch(`https://${sandbox.getHost(8001)}`, { headers });
      assert.equal(answer.status, 502);
      assert.match(await answer.text(), /port is not open/);
    });
  } else {
    test("the network changes live", async () => {
      const host = `js.${process.env.MAYFLY_TEST_SITE}`;
      const fetched = async () => (await sandbox.commands.run(`curl -s ${host} || true`)).stdout;
      assert.equal(await fetched(), "");
      await sandbox.updateNetwork({ allowOut: [host], denyOut: [ALL_TRAFFIC] });
      assert.equal(await fetched(), "hello\n");
    });

    test("its files last through a pause and a fork", async () => {
      await sandbox.files.write("state", "kept");
      await sandbox.pause(patient);
      assert.equal(await sandbox.isRunning(), false);
      await sandbox.connect(patient);
      const [fork] = await sandbox.fork(patient);
      assert.equal(await fork.files.read("state"), "kept");
      assert.equal(await fork.kill(), true);
    });
  }

  test("volumes are refused by name", () => assert.rejects(Volume.create("data"), /not support.*volumes/i));
}

function interpreter() {
  test("a cell has its output, result and error", async (context) => {
    const sandbox = await load("@e2b/code-interpreter").Sandbox.create(patient);
    context.after(() => sandbox.kill());
    const own = { context: await sandbox.createCodeContext({ cwd: "/tmp" }) };
    const cell = await sandbox.runCode("import os; print(os.getcwd()); 6 * 7", own);
    assert.deepEqual([cell.logs.stdout, cell.text], [["/tmp\n"], "42"]);
    assert.equal((await sandbox.runCode("os")).error.name, "NameError");
  });
}

describe("the JS SDK", hasInterpreter ? interpreter : sandboxes);
