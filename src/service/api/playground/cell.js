// One cell of the notebook: its editor, its buttons and what it showed.

import { renderDisplay } from "./display.js";
import { element } from "./dom.js";
import { Editor } from "./editor.js";
import { duration, message } from "./format.js";
import { Output } from "./output.js";
import { failureName, renderRefusals, showVerdict } from "./report.js";

/** @import { CellResult } from "./api.js" */

export class Cell {
  editor = new Editor();
  runButton = element("button", { class: "quiet" }, "Run");
  removeButton = element("button", { class: "quiet" }, "Remove");
  #title = element("h2");
  #verdict = element("span", { class: "verdict", role: "status" });
  #log = element("div", { class: "output", role: "log", "aria-label": "Output" });
  #notes = element("div", { class: "cell-notes" });
  #output = new Output(this.#log);
  root = element(
    "section",
    { class: "card cell" },
    element("div", { class: "bar" }, this.#title, this.#verdict, this.runButton, this.removeButton),
    this.editor.root,
    this.#log,
    this.#notes,
  );

  /** @param {string} code */
  constructor(code) {
    this.editor.load(code, "python");
    this.editor.input.setAttribute("aria-label", "Code");
  }

  /** @param {number} number */
  setNumber(number) {
    this.#title.textContent = `Cell ${number}`;
    this.root.setAttribute("aria-label", `Cell ${number}`);
  }

  clear() {
    this.#output = new Output(this.#log);
    this.#notes.replaceChildren();
    this.#end(["", "neutral"]);
  }

  showStart() {
    this.clear();
    this.runButton.textContent = "Stop";
    showVerdict(this.#verdict, ["Running", "busy"]);
  }

  /**
   * @param {string} name
   * @param {any} data
   */
  handleEvent(name, data) {
    if (name === "display") this.#output.append(renderDisplay(data));
    else this.#output.handleEvent(name, data);
  }

  /** @param {CellResult} result */
  showResult(result) {
    if (result.value) this.#output.append(renderDisplay(result.value));
    if (result.error) this.#output.write("stderr", result.error.traceback);
    this.#notes.append(...renderRefusals(result));
    if (result.truncated) this.#notes.append(element("p", { class: "muted" }, "Some of the result was cut."));
    if (result.state_lost) {
      this.#notes.append(
        element("p", { class: "muted" }, "The interpreter ended, and its variables are gone."),
      );
    }
    const [name, time] = [failureName(result.status), duration(result.duration_ms)];
    this.#end(result.status === "ok" ? [`Done in ${time}`, "good"] : [`${name} after ${time}`, "bad"]);
  }

  showStopped() {
    this.#end(["Stopped", "neutral"]);
  }

  /** @param {unknown} error */
  showError(error) {
    this.#notes.append(element("p", { class: "error", role: "alert" }, message(error)));
    this.#end(["Failed", "bad"]);
  }

  /** @param {import("./report.js").Verdict} verdict */
  #end(verdict) {
    this.runButton.textContent = "Run";
    showVerdict(this.#verdict, verdict);
  }
}
