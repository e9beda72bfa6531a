// A cell's value or display in its richest form. This is the only place where a guest's markup is parsed.

import { element } from "./dom.js";

/** @import { Display } from "./api.js" */

const MAX_TEXT = 20_000;
const ROW_HEIGHT = 28;
const MAX_FRAME_HEIGHT = 400;

/** The frame has the page's content security policy too. This one takes the service's own origin away. */
const FRAME_HEAD = `<!doctype html>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="color-scheme" content="light dark">
<style>
  body { margin: 0; font: 14px/19px system-ui, sans-serif }
  table { border: 0; border-collapse: collapse; font-variant-numeric: tabular-nums }
  th, td { border: 0; border-bottom: 1px solid #8884; padding: 4px 12px; text-align: right; white-space: nowrap }
  body > svg { display: block; max-width: 100%; max-height: 100vh; background: white }
</style>`;

/**
 * A browser may look up or connect to an address in these elements ahead of time, whatever the policy says. A tag's
 * name has no escapes, so renaming them in the text finds every one.
 */
const CONNECTING_TAG = /<(\/?)(?=(?:a|area|base|embed|form|frame|iframe|link|meta|object)[\s/>])/gi;

/**
 * The empty `sandbox` gives the frame an opaque origin, and no scripts, forms or pop-ups.
 * @param {string} markup
 * @param {string} title
 * @param {number} height The page cannot measure such a frame's content, so this is a guess that the user can change.
 */
function frame(markup, title, height) {
  const srcdoc = FRAME_HEAD + markup.replace(CONNECTING_TAG, "<$1inert-");
  const box = element("div", { class: "frame" }, element("iframe", { sandbox: "", title, srcdoc }));
  box.style.height = `${Math.min(height, MAX_FRAME_HEIGHT)}px`;
  if (!/<script/i.test(markup)) return box;
  return element("div", {}, box, element("p", { class: "muted" }, "Scripts in this output do not run."));
}

/** @param {Display} display */
export function renderDisplay({ text, html, svg, png, jpeg, markdown, latex, json }) {
  if (png || jpeg) {
    const src = png ? `data:image/png;base64,${png}` : `data:image/jpeg;base64,${jpeg}`;
    return element("img", { src, alt: text.slice(0, 200) });
  }
  if (svg) return frame(svg, "SVG output", 300);
  if (html) {
    const rows = html.match(/<tr[\s>]/gi)?.length ?? 4;
    return frame(html, "HTML output", (rows + (/<p>|<caption/i.test(html) ? 2.5 : 0.5)) * ROW_HEIGHT);
  }
  const shown = markdown ?? latex ?? (json ? JSON.stringify(json) : text);
  return element("div", {}, shown.length > MAX_TEXT ? `${shown.slice(0, MAX_TEXT)}…` : shown);
}
