// The Notebook tab: cells that take turns in the interpreter of one sandbox, which the first run makes.

import { ApiError } from "./api.js";
import { Cell } from "./cell.js";
import { byId, onRunShortcut } from "./dom.js";
import { EXAMPLE_CELLS } from "./examples.js";

/** @import { Api, Policy } from "./api.js" */

const policy = byId("notebook-policy", HTMLSelectElement);
const packages = byId("packages", HTMLInputElement);
const addButton = byId("add-cell", HTMLElement);

/** @type {Cell[]} */
const cells = [];
/** @type {Map<Cell, AbortController>} The cells that run or wait for their turn. */
const active = new Map();
/** @type {Promise<unknown>} */
let lastRun = Promise.resolve();
/** @type {Api | null} */
let api = null;
/** The sandbox's path, while there is one. */
let sandbox = "";

/**
 * @param {Api} client
 * @param {Policy[]} policies
 */
export function open(client, policies) {
  api = client;
  policy.replaceChildren(...policies.map(({ name }) => new Option(name)));
}

export function close() {
  restart();
  api = null;
}

/** @param {string} path */
function setSandbox(path) {
  sandbox = path;
  policy.disabled = packages.disabled = Boolean(path);
  byId("notebook-state", HTMLElement).textContent = path
    ? "The cells share one sandbox. Restart deletes it."
    : "The first run makes a sandbox.";
}

function restart() {
  for (const abort of active.values()) abort.abort();
  active.clear();
  for (const cell of cells) cell.clear();
  api?.deleteSandbox(sandbox);
  setSandbox("");
}

/**
 * @param {Api} client
 * @param {AbortSignal} signal
 */
async function ensureSandbox(client, signal) {
  signal.throwIfAborted();
  if (sandbox) return;
  const specs = packages.value.split(/\s+/).filter(Boolean);
  const install = specs.length > 0 && { language: "python", packages: specs };
  const made = await client.createSandbox({ policy: policy.value, ...install });
  if (signal.aborted) await client.deleteSandbox(made);
  signal.throwIfAborted();
  setSandbox(made);
}

/**
 * @param {Api} client
 * @param {Cell} cell
 * @param {AbortSignal} signal Disconnecting interrupts the cell, and keeps the variables.
 * @returns {Promise<boolean>} Whether it succeeded.
 */
async function execute(client, cell, signal) {
  try {
    await ensureSandbox(client, signal);
    const options = { body: { code: cell.editor.input.value }, signal };
    const result = await client.stream("POST", `${sandbox}/python`, options, cell.handleEvent.bind(cell));
    cell.showResult(result);
    return result.status === "ok";
  } catch (error) {
    if (signal.aborted) return false;
    cell.showError(error);
    // The service stopped the sandbox as idle, so the next run makes another.
    if (error instanceof ApiError && error.code === "not_found") setSandbox("");
    return false;
  } finally {
    if (!signal.aborted) active.delete(cell);
  }
}

/** @param {Cell} cell */
async function run(cell) {
  const [client, abort] = [api, new AbortController()];
  if (!client || active.has(cell)) return false;
  active.set(cell, abort);
  cell.showStart();
  return (lastRun = lastRun.then(() => execute(client, cell, abort.signal)));
}

async function runAll() {
  for (const cell of [...cells]) {
    if (cells.includes(cell) && !(await run(cell))) return;
  }
}

/** @param {Cell} cell */
function stop(cell) {
  active.get(cell)?.abort();
  active.delete(cell);
  cell.showStopped();
}

/** @param {Cell} cell */
function remove(cell) {
  stop(cell);
  const index = cells.indexOf(cell);
  cells.splice(index, 1);
  cell.root.remove();
  cells.forEach((other, at) => other.setNumber(at + 1));
  (cells[index]?.editor.input ?? addButton).focus();
}

/** @param {string} code */
function add(code) {
  const cell = new Cell(code);
  cell.setNumber(cells.push(cell));
  cell.runButton.addEventListener("click", () => (active.has(cell) ? stop(cell) : run(cell)));
  cell.removeButton.addEventListener("click", () => remove(cell));
  onRunShortcut(cell.root, () => run(cell));
  byId("cells", HTMLElement).append(cell.root);
  return cell;
}

EXAMPLE_CELLS.forEach(add);
setSandbox("");
addButton.addEventListener("click", () => add("").editor.input.focus());
byId("run-all", HTMLElement).addEventListener("click", runAll);
byId("restart", HTMLElement).addEventListener("click", restart);
