// A guest's output as it comes. Only its end is kept, and a terminal's escape sequences are left out.

import { element } from "./dom.js";

const MAX_CHARACTERS = 100_000;
const MAX_PIECES = 1000;
/* eslint-disable no-control-regex -- These match a terminal's control characters. */
const ESCAPE = /\x1b(?:\[[0-?]{0,64}[ -/]?[@-~]|\][^\x07\x1b]{0,256}(?:\x07|\x1b\\)|[()]?[0-~])|\x07/g;
/** What may go on in the next event. */
const UNFINISHED = /(?:\r|\x1b\[?[0-?]{0,64})$/;
/* eslint-enable no-control-regex */

export class Output {
  #root;
  /** @type {{node: Element, text?: Text}[]} */
  #pieces = [];
  #characters = 0;
  #unfinished = "";
  #gap = element("p", { class: "muted" }, "Some earlier output is not shown.");
  #isScrollPending = false;

  /** @param {HTMLElement} root It is emptied. */
  constructor(root) {
    this.#root = root;
    root.replaceChildren();
  }

  /**
   * Shows an event of the API, if it is output.
   * @param {string} name
   * @param {{data: string}} event
   */
  handleEvent(name, event) {
    if (name === "stdout" || name === "stderr") this.write(name, event.data);
    if (name === "skipped") this.#markGap();
  }

  /**
   * @param {"stdout" | "stderr" | "stdin"} stream
   * @param {string} data
   */
  write(stream, data) {
    data = this.#unfinished + data;
    this.#unfinished = UNFINISHED.exec(data)?.[0] ?? "";
    data = data.slice(0, data.length - this.#unfinished.length).replace(ESCAPE, "");
    if (!data) return;
    this.followEnd();
    // A carriage return starts its line again, as a progress bar expects.
    const lines = data.replace(/\r+/g, "\r").split(/\r?\n/);
    const text = this.#lastText(stream);
    this.#characters -= text.length;
    if (lines[0].includes("\r")) text.deleteData(text.data.lastIndexOf("\n") + 1, text.length);
    text.appendData(lines.map((line) => line.slice(line.lastIndexOf("\r") + 1)).join("\n"));
    this.#characters += text.length;
    this.#trim();
  }

  /** @param {Element} node */
  append(node) {
    this.#pieces.push({ node });
    this.#root.append(node);
    this.#trim();
  }

  /** @param {string} stream */
  #lastText(stream) {
    const last = this.#pieces.at(-1);
    if (last?.text && last.node.className === stream) return last.text;
    const text = new Text();
    const node = element("span", { class: stream }, text);
    this.#pieces.push({ node, text });
    this.#root.append(node);
    return text;
  }

  #trim() {
    while (this.#characters > MAX_CHARACTERS || this.#pieces.length > MAX_PIECES) {
      const { node, text } = this.#pieces[0];
      const excess = this.#pieces.length > MAX_PIECES ? Infinity : this.#characters - MAX_CHARACTERS;
      this.#characters -= Math.min(excess, text?.length ?? 0);
      if (text && text.length > excess) {
        text.deleteData(0, excess);
      } else {
        node.remove();
        this.#pieces.shift();
      }
      this.#markGap();
    }
  }

  #markGap() {
    if (!this.#gap.parentNode) this.#root.prepend(this.#gap);
  }

  /** Keeps the end in view unless the user has scrolled up. It measures once a frame, since layout is slow. */
  followEnd() {
    if (this.#isScrollPending) return;
    this.#isScrollPending = true;
    const root = this.#root;
    const isAtEnd = root.scrollHeight - root.scrollTop - root.clientHeight < 40;
    requestAnimationFrame(() => {
      this.#isScrollPending = false;
      if (isAtEnd) root.scrollTop = root.scrollHeight;
    });
  }
}
