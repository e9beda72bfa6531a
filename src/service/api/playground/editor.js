// A code editor: a transparent text area over a highlighted copy of its text. The Tab key leaves it.

import { element } from "./dom.js";

/** Longer text is shown plain, so that typing stays fast. */
const MAX_HIGHLIGHTED = 20_000;
/** One list serves every language. */
const KEYWORDS =
  `as async await begin break case catch class const continue def do elif else end except export
  false False finally fn for from fun func function if implicit import in include int let local match module mut
  my new nil None null package private program public record return static struct then throw true True try use
  using val var void while with yield FROM SELECT UNION WHERE WITH`.split(/\s+/);
/** @type {Record<string, string>} */
const LINE_COMMENTS = {
  ...Object.fromEntries(["python", "bash", "ruby", "perl", "r"].map((name) => [name, "#"])),
  ...Object.fromEntries(["lua", "haskell", "sql"].map((name) => [name, "--"])),
  fortran: "!",
};
/** The classes of the groups in `highlight`. */
const TOKENS = ["comment", "string", "number", "keyword"];

/**
 * @param {string} text
 * @param {string} language
 */
function highlight(text, language) {
  if (text.length > MAX_HIGHLIGHTED) return [text];
  const groups = [
    `${LINE_COMMENTS[language] ?? "//"}.*`,
    /"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|`[^`]*`/.source,
    /\b\d[\d_.]*/.source,
    `\\b(?:${KEYWORDS.join("|")})\\b`,
  ];
  // `split` gives each stretch of plain text, and then one item for each group.
  return text.split(new RegExp(groups.map((group) => `(${group})`).join("|"))).flatMap((piece, index) => {
    const token = TOKENS[(index % (TOKENS.length + 1)) - 1];
    return !piece ? [] : [token ? element("span", { class: token }, piece) : piece];
  });
}

export class Editor {
  #numbers = element("pre", { class: "numbers", "aria-hidden": "true" });
  #copy = element("pre", { "aria-hidden": "true" });
  #language = "";
  input = element("textarea", { rows: "1", wrap: "off", spellcheck: "false", autocapitalize: "off" });
  root = element("div", { class: "editor" }, this.#numbers, this.#copy, this.input);

  constructor() {
    this.input.addEventListener("input", () => this.#render());
    this.input.addEventListener("keydown", (event) => this.#indentNewLine(event));
  }

  /**
   * @param {string} text
   * @param {string} language
   */
  load(text, language) {
    this.input.value = text;
    this.#language = language;
    this.#render();
    this.root.scrollTo(0, 0);
  }

  #render() {
    const text = this.input.value;
    this.#numbers.textContent = Array.from(text.split("\n"), (_, index) => index + 1).join("\n");
    this.#copy.replaceChildren(...highlight(text, this.#language), "\n");
    // The browser scrolled the text area to its caret before the copy made it grow.
    this.root.scrollBy(this.input.scrollLeft, this.input.scrollTop);
    this.input.scrollTo(0, 0);
  }

  /** @param {KeyboardEvent} event */
  #indentNewLine(event) {
    if (event.key !== "Enter" || event.ctrlKey || event.metaKey || event.isComposing) return;
    const before = this.input.value.slice(0, this.input.selectionStart);
    const line = before.slice(before.lastIndexOf("\n") + 1);
    const indent =
      line.slice(0, line.length - line.trimStart().length) + (/[:{[(]$/.test(line) ? "    " : "");
    // Unlike its successors, `execCommand` keeps the undo history.
    if (document.execCommand("insertText", false, `\n${indent}`)) event.preventDefault();
  }
}
