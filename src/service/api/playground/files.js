// The program's files: their tabs, their names and the editor. Each language keeps its own.

import { byId, element } from "./dom.js";
import { Editor } from "./editor.js";
import { exampleFiles } from "./examples.js";
import { tabList } from "./tabs.js";

/** @import { SourceFile } from "./api.js" */

const tabs = byId("file-tabs", HTMLElement);
const name = byId("file-name", HTMLInputElement);
const remove = byId("remove-file", HTMLButtonElement);
const editor = new Editor();

/** @type {Map<string, SourceFile[]>} */
const filesByLanguage = new Map();
/** @type {SourceFile[]} */
let files = [];
let language = "";
let selected = 0;

const select = tabList(tabs, (index) => {
  selected = index;
  name.value = files[index].path;
  editor.load(files[index].content, language);
});

/** @param {SourceFile} file */
const title = (file) => file.path || "(no name)";

/** @param {number} index The file to select. */
function render(index) {
  tabs.replaceChildren(
    ...files.map((file) => element("button", { role: "tab", "aria-controls": "file" }, title(file))),
  );
  remove.disabled = files.length === 1;
  select(index);
}

function add() {
  const extension = /\.\w+$/.exec(files[0].path)?.[0] ?? "";
  let number = files.length + 1;
  while (files.some((file) => file.path === `file${number}${extension}`)) number++;
  render(files.push({ path: `file${number}${extension}`, content: "" }) - 1);
  name.focus();
  name.select();
}

/** @param {string} chosen */
export function showFilesOf(chosen) {
  language = chosen;
  files = filesByLanguage.get(language) ?? exampleFiles(language);
  filesByLanguage.set(language, files);
  render(0);
}

export const currentFiles = () => structuredClone(files);

editor.input.setAttribute("aria-label", "Code");
byId("file", HTMLElement).append(editor.root);
editor.input.addEventListener("input", () => (files[selected].content = editor.input.value));
name.addEventListener("input", () => {
  files[selected].path = name.value;
  tabs.children[selected].textContent = title(files[selected]);
});
byId("add-file", HTMLElement).addEventListener("click", add);
remove.addEventListener("click", () => {
  if (files[selected].content && !confirm(`Remove ${title(files[selected])}?`)) return;
  files.splice(selected, 1);
  render(Math.max(selected - 1, 0));
  editor.input.focus();
});
