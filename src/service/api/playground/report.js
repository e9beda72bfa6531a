// A result in words: its verdict, what it used, what was refused, and the layers that were enforced.

import { element, figures } from "./dom.js";
import { duration, size } from "./format.js";

/**
 * @import { Enforced, Refusals, RunResult } from "./api.js"
 * @typedef {[text: string, tone: "good" | "bad" | "busy" | "neutral"]} Verdict
 */

/** @type {Record<string, string>} */
const FAILURES = {
  timed_out: "Timed out",
  cpu_limit: "CPU time limit",
  memory_limit: "Memory limit",
  output_limit: "Output limit",
  cancelled: "Cancelled",
  error: "Error",
  died: "The interpreter died",
};

/**
 * @param {HTMLElement} target
 * @param {Verdict} verdict
 */
export function showVerdict(target, [text, tone]) {
  target.textContent = text;
  target.dataset.tone = tone;
}

/** @param {string} status Of a run or a cell. The service may add more. */
export const failureName = (status) => FAILURES[status] ?? status;

/**
 * @param {RunResult} result
 * @returns {Verdict}
 */
export function verdictOf({ status, stage, exit_code, signal }) {
  if (stage === "compile") {
    return [status === "exited" ? "Compile error" : `Compiler: ${failureName(status)}`, "bad"];
  }
  if (status === "exited") return [`Exited with ${exit_code}`, exit_code === 0 ? "good" : "bad"];
  return [status === "signaled" ? `Killed by signal ${signal}` : failureName(status), "bad"];
}

/**
 * @param {string} title
 * @param {string} className
 * @param {HTMLElement[]} items
 */
function titledList(title, className, items) {
  if (items.length === 0) return [];
  return [element("h3", {}, title), element("ul", { class: className, "aria-label": title }, ...items)];
}

/** @param {Refusals} result */
export function renderRefusals({ denials, notes }) {
  const denied = denials.map(({ kind, name, count }) =>
    element("li", { "data-tone": "bad" }, `${kind} `, element("b", {}, name), count > 1 ? ` ×${count}` : ""),
  );
  const noted = notes.map(({ text, advice }) =>
    element("li", {}, text, element("p", { class: "muted" }, advice ?? "")),
  );
  return [...titledList("Denials", "chips", denied), ...titledList("Notes", "notes", noted)];
}

/** @param {Enforced} enforced */
function renderLayers({ namespaces, landlock_abi, seccomp, cgroup }) {
  const layers = {
    Namespaces: namespaces?.join(", "),
    Landlock: landlock_abi && `ABI ${landlock_abi}`,
    seccomp: seccomp && "filter",
    cgroup,
  };
  const items = Object.entries(layers).map(([name, detail]) =>
    element("li", { "data-tone": detail ? "good" : "bad" }, element("b", {}, name), ` ${detail || "off"}`),
  );
  return titledList("Enforced layers", "chips", items);
}

/** @param {RunResult} result */
export function renderReport(result) {
  /** @type {[string, string][]} */
  const used = [
    ["Wall time", duration(result.duration_ms)],
    ["CPU time", duration(result.usage.cpu_ms)],
    ["Peak memory", size(result.usage.peak_memory_bytes)],
  ];
  const { compile } = result;
  if (compile) used.push(["Compile time", compile.duration_ms ? duration(compile.duration_ms) : "cached"]);
  const warnings = compile ? (compile.stdout + compile.stderr).trim().slice(0, 20_000) : "";
  return [
    figures(used),
    ...titledList(
      "Compiler output",
      "notes",
      warnings ? [element("li", {}, element("pre", {}, warnings))] : [],
    ),
    ...renderRefusals(result),
    ...renderLayers(result.enforced),
  ];
}
