// ARIA's tabs pattern: a tab list is one stop of the Tab key, and the arrow keys move within it.

/**
 * @param {HTMLElement} list Its children are the tabs, and may change.
 * @param {(index: number) => void} onSelect
 * @returns {(index: number) => void} Selects a tab.
 */
export function tabList(list, onSelect) {
  const tabs = () => [...list.querySelectorAll("button")];
  /** @param {Event} event */
  const indexOf = (event) => tabs().findIndex((tab) => tab === event.target);
  /** @param {number} selected */
  const select = (selected) => {
    for (const [index, tab] of tabs().entries()) {
      tab.setAttribute("aria-selected", String(index === selected));
      tab.tabIndex = index === selected ? 0 : -1;
    }
    onSelect(selected);
  };
  list.addEventListener("click", (event) => {
    if (indexOf(event) >= 0) select(indexOf(event));
  });
  list.addEventListener("keydown", (event) => {
    const [at, count] = [indexOf(event), tabs().length];
    const next = { ArrowLeft: at + count - 1, ArrowRight: at + 1, Home: 0, End: count - 1 }[event.key];
    if (next === undefined) return;
    event.preventDefault();
    select(next % count);
    tabs()[next % count].focus();
  });
  return select;
}
