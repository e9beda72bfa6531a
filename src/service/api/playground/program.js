// The Program tab: the choice of language and policy, the Run button, the output and the input.

import { byId, onRunShortcut } from "./dom.js";
import { currentFiles, showFilesOf } from "./files.js";
import { message } from "./format.js";
import { Output } from "./output.js";
import { renderReport, showVerdict, verdictOf } from "./report.js";
import { Run } from "./run.js";

/** @import { Api, Language, Policy } from "./api.js" */

const language = byId("language", HTMLSelectElement);
const policy = byId("policy", HTMLSelectElement);
const button = byId("run", HTMLButtonElement);
const verdict = byId("verdict", HTMLElement);
const log = byId("output", HTMLElement);
const report = byId("report", HTMLElement);
const errorText = byId("run-error", HTMLElement);
const inputFields = byId("input-fields", HTMLFieldSetElement);
const input = byId("input", HTMLInputElement);

/** @type {{api: Api, policies: Policy[]} | null} */
let tenant = null;
/** @type {Run | null} */
let running = null;
let output = new Output(log);

/**
 * @param {Api} api
 * @param {Language[]} languages
 * @param {Policy[]} policies
 */
export function open(api, languages, policies) {
  tenant = { api, policies };
  const wanted = language.value || "python";
  // Of a language's several versions, the first is the one that its name runs.
  const distinct = languages.filter((one) => languages.find(({ name }) => name === one.name) === one);
  language.replaceChildren(
    ...distinct.map(({ name, version }) => new Option(`${name} ${version}`, name, name === wanted)),
  );
  policy.replaceChildren(...policies.map(({ name }) => new Option(name)));
  showFilesOf(language.value);
  showLimits();
}

export function close() {
  running?.abort();
  tenant = null;
  setRunning(null);
  clear();
}

function clear() {
  output = new Output(log);
  for (const part of [verdict, report, errorText]) part.replaceChildren();
}

function showLimits() {
  if (!tenant) return;
  const { limits, allow_hosts, allow_registries } = tenant.policies[policy.selectedIndex];
  const hosts = [...allow_hosts, ...(allow_registries ? ["package registries"] : [])];
  const network = hosts.length > 0 ? `network: ${hosts.join(", ")}` : "no network";
  byId("limits", HTMLElement).textContent =
    `${limits.timeout} timeout · ${limits.memory} memory · ${network}`;
}

/** @param {Run | null} run */
function setRunning(run) {
  running = run;
  button.textContent = run ? "Stop" : "Run";
  button.classList.toggle("stop", Boolean(run));
  input.value = "";
  disableInput();
}

function disableInput() {
  if (inputFields.contains(document.activeElement)) log.focus();
  inputFields.disabled = true;
}

async function start() {
  if (!tenant) return;
  const run = new Run(tenant.api, {
    language: language.value,
    policy: policy.value,
    files: currentFiles(),
    hasTerminal: byId("terminal", HTMLInputElement).checked,
  });
  clear();
  setRunning(run);
  showVerdict(verdict, ["Starting", "busy"]);
  // On a narrow screen the output is below the editor.
  log.scrollIntoView({ block: "nearest" });
  try {
    const result = await run.execute(handleEvent);
    if (running !== run) return;
    // Only the run stage streams.
    if (result.stage !== "run") output.write("stderr", result.stdout + result.stderr);
    // The report takes room from the output.
    output.followEnd();
    report.replaceChildren(...renderReport(result));
    showVerdict(verdict, run.isStopped ? ["Stopped", "neutral"] : verdictOf(result));
  } catch (error) {
    if (running !== run) return;
    if (!run.isStopped) errorText.textContent = message(error);
    showVerdict(verdict, run.isStopped ? ["Stopped", "neutral"] : ["Failed", "bad"]);
  }
  setRunning(null);
}

/**
 * @param {string} name
 * @param {any} data
 */
function handleEvent(name, data) {
  output.handleEvent(name, data);
  if (name !== "start") return;
  showVerdict(verdict, ["Running", "busy"]);
  inputFields.disabled = false;
}

/** @param {{data?: string, eof?: boolean}} body */
function sendInput(body) {
  const run = running;
  // A terminal echoes by itself.
  if (body.data && !run?.job.hasTerminal) output.write("stdin", body.data);
  input.value = "";
  run?.sendInput(body).catch((error) => {
    if (running === run) errorText.textContent = message(error);
  });
}

function stop() {
  showVerdict(verdict, ["Stopping", "busy"]);
  running?.stop();
}

language.addEventListener("change", () => showFilesOf(language.value));
policy.addEventListener("change", showLimits);
button.addEventListener("click", () => (running ? stop() : start()));
onRunShortcut(byId("program", HTMLElement), () => running ?? start());
byId("input-form", HTMLElement).addEventListener("submit", (event) => {
  event.preventDefault();
  sendInput({ data: `${input.value}\n` });
});
byId("end-input", HTMLElement).addEventListener("click", () => {
  sendInput({ data: input.value, eof: true });
  disableInput();
});
