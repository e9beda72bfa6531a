// The Account tab: the tenant's usage, sandboxes and stored jobs.

import { byId, element, figures } from "./dom.js";
import { date, duration, message, size } from "./format.js";

/**
 * @import { Api } from "./api.js"
 * @typedef {{runs: number, cpu_ms: number, queued_jobs: number,
 *   stored_bytes: {snapshots: number, blobs: number, jobs: number}}} Usage
 * @typedef {{id: string, policy: string, created: string, labels?: Record<string, string>,
 *   parked?: boolean}} Sandbox
 * @typedef {{id: string, kind: string, state: string, created: string, ended: string | null}} StoredJob
 */

const MAX_JOBS = 50;

const data = byId("account-data", HTMLElement);
const errorText = byId("account-error", HTMLElement);
let abort = new AbortController();

/**
 * @param {string} title
 * @param {(Node | string)[]} content
 */
function card(title, ...content) {
  const bar = element("div", { class: "bar" }, element("h2", {}, title));
  return element("section", { class: "card", "aria-label": title }, bar, ...content);
}

/**
 * @param {string[]} columns
 * @param {string[][]} rows
 */
function table(columns, rows) {
  if (rows.length === 0) return element("p", { class: "muted empty" }, "None");
  const head = element("tr", {}, ...columns.map((name) => element("th", { scope: "col" }, name)));
  const body = rows.map((row) => element("tr", {}, ...row.map((text) => element("td", {}, text))));
  const whole = element("table", {}, element("thead", {}, head), element("tbody", {}, ...body));
  return element("div", { class: "scroll", tabindex: "0" }, whole);
}

/** @param {Usage} usage */
function usageCard({ runs, cpu_ms, queued_jobs, stored_bytes }) {
  const totals = figures([
    ["Runs", runs.toLocaleString()],
    ["CPU time", duration(cpu_ms)],
    ["Queued jobs", queued_jobs.toLocaleString()],
    ["Snapshots", size(stored_bytes.snapshots)],
    ["Blobs", size(stored_bytes.blobs)],
    ["Stored jobs", size(stored_bytes.jobs)],
  ]);
  return card("Usage", totals);
}

/** @param {{sandboxes: Sandbox[]}} list */
function sandboxesCard({ sandboxes }) {
  const rows = sandboxes.map(({ id, policy, created, labels = {}, parked }) => {
    const pairs = Object.entries(labels).map(([name, value]) => `${name}=${value}`);
    return [id, policy, parked ? "parked" : "live", date(created), pairs.join(", ")];
  });
  return card("Sandboxes", table(["Id", "Policy", "State", "Created", "Labels"], rows));
}

/** @param {{jobs: StoredJob[]}} list */
function jobsCard({ jobs }) {
  const rows = jobs.map(({ id, kind, state, created, ended }) => [
    id,
    kind,
    state,
    date(created),
    date(ended),
  ]);
  const more = element("p", { class: "muted empty" }, `These are the newest ${MAX_JOBS}.`);
  const shown = table(["Id", "Kind", "State", "Created", "Ended"], rows);
  return card("Stored jobs", shown, jobs.length === MAX_JOBS ? more : "");
}

/** @param {Api} api */
export async function refresh(api) {
  abort.abort();
  const { signal } = (abort = new AbortController());
  try {
    const [usage, sandboxes, jobs] = await Promise.all(
      ["usage", "sandboxes", `jobs?limit=${MAX_JOBS}`].map((path) => api.request("GET", path, { signal })),
    );
    data.replaceChildren(usageCard(usage), sandboxesCard(sandboxes), jobsCard(jobs));
    errorText.replaceChildren();
  } catch (error) {
    if (!signal.aborted) errorText.textContent = message(error);
  }
}

export function close() {
  abort.abort();
  data.replaceChildren();
  errorText.replaceChildren();
}
