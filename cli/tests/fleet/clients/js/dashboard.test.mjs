// The dashboard in Chromium, on a fleet of the regions `eu` and `us`. The tests share it, and run in order.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createRequire } from "node:module";
import { env } from "node:process";
import { after, afterEach, test } from "node:test";

const { chromium } = createRequire(`${env.MAYFLY_TEST_JS}/`)("playwright-core");

const GATEWAY = env.MAYFLY_URL.split(",")[0];
const ADMIN = env.MAYFLY_API_KEY;
const PATIENCE_MS = 120_000;
const MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>";

const as = (key) => ({ env: { ...env, MAYFLY_API_KEY: key }, encoding: "utf8", timeout: PATIENCE_MS });
const mayfly = (key, words, more = [], input = "") =>
  execFileSync("mayfly", [...words.split(" "), ...more], { ...as(key), input }).trim();

function tenant(name) {
  const key = mayfly(ADMIN, `tenant create ${name} --vms 2`);
  mayfly(ADMIN, `tenant grant ${name} emulated --reason tests --expires 1h`);
  return key;
}

const [ANN, BOB] = ["ann", "bob"].map(tenant);
const quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"];
const browser = await chromium.launch({ executablePath: env.MAYFLY_TEST_CHROMIUM, args: quiet });
const complaints = [];
const ids = {};

after(() => browser.close());
afterEach(async () => {
  await Promise.all(browser.contexts().map((context) => context.close()));
  assert.deepEqual(complaints.splice(0), []);
});

async function signIn(page, key) {
  await page.getByLabel("API key").fill(key);
  await page.keyboard.press("Enter");
}

/** `refusals` are the failed requests that the test expects, which Chromium logs as errors. */
async function open(key, view = "", refusals = /^$/) {
  const page = await browser.newPage();
  page.setDefaultTimeout(PATIENCE_MS);
  page.on("console", (message) => refusals.test(message.text()) || complaints.push(message.text()));
  page.on("pageerror", (error) => complaints.push(error.stack));
  page.on("dialog", (dialog) => complaints.push(`a dialog: ${dialog.message()}`));
  page.on("request", (request) => {
    const url = request.url();
    if (!url.startsWith(`${GATEWAY}/dashboard`) || url.includes("mf_")) complaints.push(`a request for ${url}`);
  });
  await page.goto(`${GATEWAY}/dashboard#/${view}`);
  await signIn(page, key);
  return page;
}

const card = (page, title) => page.getByRole("region", { name: title });
const shows = (place, text) => place.getByText(text).first().waitFor();
const go = (page, tab) => page.getByRole("navigation", { name: "Views" }).getByText(tab).click();
const call = (key, path) => fetch(`${GATEWAY}/dashboard/api/${path}`, { headers: { authorization: `Bearer ${key}` } });

async function lookUp(page, id) {
  await page.getByRole("search").waitFor();
  await page.keyboard.press("/");
  await page.keyboard.type(`${id}\n`);
}

test("only a live key signs in, and it is kept in no cookie", async () => {
  const page = await open("mf_wrong", "nodes", /status of 401/);
  await shows(page.getByRole("alert"), /key/);
  await signIn(page, ADMIN);
  await shows(card(page, "Schedulers and workers"), "leader");
  await shows(card(page, "Schedulers and workers"), "emulated");
  await page.reload();
  await shows(page, "default · admin");
  assert.deepEqual(await page.context().cookies(), []);
  await go(page, "Rollouts");
  await shows(page, "There has been no rollout");
  await page.getByRole("button", { name: "Sign out" }).click();
  await page.getByLabel("API key").waitFor();
  assert.deepEqual(await page.evaluate(() => [sessionStorage.length, localStorage.length]), [0, 0]);
});

test("every answer is guarded, and bad requests are refused", async () => {
  for (const [path, status] of [
    ["", 200],
    ["/main.js", 200],
    ["/tsconfig.json", 404],
    ["/api/session", 401],
  ]) {
    const { headers, status: found } = await fetch(`${GATEWAY}/dashboard${path}`);
    assert.equal(found, status, path);
    assert.match(headers.get("content-security-policy"), /default-src 'none'.*frame-ancestors 'none'/);
    assert.equal(headers.get("x-content-type-options"), "nosniff");
  }
  const ofSandbox = { headers: { "e2b-sandbox-id": "s1", "e2b-sandbox-port": "80" } };
  assert.equal((await fetch(`${GATEWAY}/dashboard`, ofSandbox)).ok, false);
  assert.equal((await fetch(`${GATEWAY}/dashboard/api/session`, { method: "POST" })).status, 405);
  for (const path of ["task?id=../x", "events", "batches?from=-1", "task?id=s1&at=x", "tripwires?severity=x"]) {
    assert.equal((await call(ADMIN, path)).status, 400, path);
  }
  for (const path of ["nodes", "rollouts", "tour"]) assert.equal((await call(ANN, path)).status, 403, path);
});

test("a running task's output is live and stays text, and its owner still gets all of it", async () => {
  const page = await open(ANN, "tasks");
  await shows(page, "Nothing is queued");
  const script = `printf '%s\\033[31m\\342\\200\\256\\377\\n' '${MARKUP}'; read go; echo after $go; read go
    (: >/dev/tcp/192.0.2.1/443) 2>/dev/null; test -S /run/docker.sock; exit 3`;
  const owner = spawn("mayfly", ["run", "--", "bash", "-c", script], as(ANN));
  const heard = [];
  owner.stdout.on("data", (data) => heard.push(data));
  await card(page, "Live in ann").getByRole("link", { name: /^s/ }).click();
  ids.task = new URLSearchParams(page.url().split("?")[1]).get("id");
  await shows(card(page, "Output"), `${MARKUP}\\x1b[31m\\u{202e}\\xff`);
  assert.equal(await page.locator("main img, main script").count(), 0);

  const reader = mayfly(ADMIN, "tenant key create ann --scope read");
  assert.match((await (await call(reader, `output?id=${ids.task}`)).json()).missing, /`run` scope/);

  const overview = await open(ANN);
  await card(overview, "Load").getByRole("img", { name: "VMs 1, queued 0" }).waitFor();
  await overview.close();

  owner.stdin.write("a while\n");
  await shows(card(page, "Output"), "after a while");
  owner.stdin.end("\n");
  assert.deepEqual(await once(owner, "close"), [3, null]);
  assert.equal(Buffer.concat(heard).toString("latin1"), `${MARKUP}\x1b[31m\xe2\x80\xae\xff\nafter a while\n`);
  for (const event of ["started", "runtime-socket", "exit 3"]) await shows(card(page, "Timeline"), event);
  await shows(card(page, "Denied connections"), "192.0.2.1:443");

  await go(page, "Tasks");
  await shows(card(page, "Recently ended"), MARKUP);
  await go(page, "Tripwires");
  await shows(page, "192.0.2.1:443");
  await page.getByRole("link", { name: "High", exact: true }).click();
  await page.getByText("192.0.2.1:443").waitFor({ state: "detached" });
  await shows(page, "/run/docker.sock");
});

test("the overview plots what has run", async () => {
  const page = await open(ADMIN);
  await card(page, "Start latency").locator(".line[d^=M]").first().waitFor({ state: "attached" });
  await shows(card(page, "Recently ended"), ids.task);
  await shows(card(page, "Tenants"), "bob");
  const { points } = await (await call(ADMIN, "overview")).json();
  assert.ok(points.some(({ ended_per_s, p50_ms, p99_ms }) => ended_per_s > 0 && p50_ms > 0 && p99_ms >= p50_ms));
});

test("a batch's results come in pages, and by outcome, name and id", async () => {
  const line = (id, script) => JSON.stringify({ id, command: ["bash", "-c", script] });
  const lines = [line(MARKUP, "seq 30000; exit 1"), ...Array.from({ length: 119 }, (_, n) => line(n, "sleep 600"))];
  ids.batch = mayfly(ANN, "batch submit -", [], lines.join("\n"));
  const page = await open(ANN, "batches");
  await page.getByRole("link", { name: ids.batch }).click();
  const results = card(page, "Results");
  await shows(results, MARKUP);
  await card(page, "Running").getByRole("link").first().waitFor();
  mayfly(ANN, `batch cancel ${ids.batch}`);
  await shows(results, "1–50 of 120");
  await results.getByRole("link", { name: "Last" }).click();
  await shows(results, "101–120 of 120");
  assert.equal(await results.locator("tbody tr").count(), 20);
  await results.getByRole("link", { name: "failed 1" }).click();
  await shows(results, MARKUP);
  assert.equal(await results.locator("tbody tr").count(), 1);
  await results.getByRole("link", { name: "All" }).click();
  await shows(results, "1–50 of 120");
  await results.getByLabel("Name").fill("118");
  await page.keyboard.press("Enter");
  await results.getByText(MARKUP).waitFor({ state: "detached" });
  await shows(results, "-119-eu");

  await page.getByRole("heading", { level: 1 }).click();
  await lookUp(page, ids.batch.replace("-eu", "-0-eu"));
  await shows(card(page, "Output"), "the first 64 KiB of 165 KiB");
  for (const event of ["queued", "seq 30000", "exit 1"]) await shows(card(page, "Timeline"), event);
});

test("another tenant sees none of it, and an admin only its events", async () => {
  const page = await open(BOB, "", /status of 404/);
  await shows(card(page, "Quota"), "bob");
  assert.doesNotMatch(await page.locator("body").innerText(), /\bann\b|Nodes|-eu/);
  for (const id of [ids.task, ids.batch]) {
    await lookUp(page, id);
    await shows(page, new RegExp(`There is no .*${id}`));
  }
  const batched = ids.batch.replace("-eu", "-0-eu");
  for (const key of [BOB, ADMIN]) {
    const paths = [`task?id=${batched}`, `results?id=${ids.batch}`, `output?id=${ids.task}`, `output?id=${batched}`];
    for (const path of paths) assert.equal((await call(key, path)).status, 404, path);
  }
  for (const path of [`events?id=${ids.task}`, "recent", "tripwires"]) {
    const counted = async (key) => (await (await call(key, path)).json()).events.length;
    assert.deepEqual([await counted(BOB), (await counted(ANN)) > 0], [0, true], path);
  }
  const admin = await open(ADMIN, `task?id=${ids.task}`, /status of 404/);
  await shows(admin, "It belongs to the tenant ann");
  await shows(card(admin, "Timeline"), "exit 3");
});

test("an id leads to its region, where a sandbox lists its commands", async () => {
  const id = mayfly(ADMIN, "sandbox create --region us");
  const page = await open(ADMIN, "regions");
  await page.getByRole("row", { name: /^us ready/ }).waitFor();
  await lookUp(page, id);
  await shows(card(page, "Commands"), "It has run no command");
  assert.equal(await page.getByLabel("Region", { exact: true }).inputValue(), "us");
  mayfly(ADMIN, `sandbox exec ${id} -- echo taken`);
  await shows(card(page, "Output"), "The output is not kept");
  mayfly(ADMIN, `sandbox exec ${id} --detach -- sh -c`, ["echo left $((6 * 7)); sleep 600"]);
  await shows(card(page, "Output"), "left 42");
  await page.getByLabel("Region", { exact: true }).selectOption("eu");
  await shows(card(page, "Live in default"), "Nothing is queued");
  mayfly(ADMIN, `sandbox kill ${id}`);
});

test("a lost connection is shown until it is back, and a revoked key loses the view", async () => {
  const page = await open(BOB, "batches", /status of 401|net::ERR_/);
  await shows(page, "There is no batch");
  await page.context().setOffline(true);
  await shows(page.getByRole("status"), "Disconnected");
  await shows(page, "There is no batch");
  await page.context().setOffline(false);
  await shows(page.getByRole("status"), "Live");
  mayfly(ADMIN, `tenant key revoke ${(await (await call(BOB, "session")).json()).key}`);
  await page.getByLabel("API key").waitFor();
  assert.equal(await page.locator("main").count(), 0);
});

test("a rollout's progress is shown as it changes", async () => {
  const page = await open(ADMIN, "rollouts");
  const version = mayfly(ADMIN, "kernel add", [env.MAYFLY_TEST_KERNEL]);
  mayfly(ADMIN, `rollout start --guest-kernel ${version} --check`, ["sleep 600"]);
  await shows(page.getByRole("heading", { level: 1 }), version);
  await shows(card(page, "Workers"), "canary");
  await card(page, "Across regions")
    .getByRole("row", { name: /^us planned/ })
    .waitFor();
  mayfly(ADMIN, "rollout cancel");
  await shows(card(page, "The last rollouts"), "cancelled");
});
