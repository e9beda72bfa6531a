// Finding and making elements. A string always becomes a text node, so a guest's text is never parsed as HTML.

/**
 * @template {HTMLElement} T
 * @param {string} id
 * @param {new () => T} type
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`#${id} is no ${type.name}`);
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string>} attributes
 * @param {(Node | string)[]} children
 */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/**
 * A row of labelled figures.
 * @param {[label: string, value: string][]} pairs
 */
export function figures(pairs) {
  const items = pairs.map(([label, value]) =>
    element("div", {}, element("dt", {}, label), element("dd", {}, value)),
  );
  return element("dl", { class: "figures" }, ...items);
}

/**
 * Calls `action` on Ctrl+Enter or Cmd+Enter inside `target`.
 * @param {HTMLElement} target
 * @param {() => void} action
 */
export function onRunShortcut(target, action) {
  target.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    action();
  });
}
