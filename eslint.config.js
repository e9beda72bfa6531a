// ESLint's rules, for the playground and for the tests that run in Node. scripts/lint runs it.

import js from "@eslint/js";
import globals from "globals";

const PLAYGROUND = "src/service/api/playground/**";
const PARSES_HTML = ["innerHTML", "outerHTML", "insertAdjacentHTML", "setHTMLUnsafe"];

export default [
  js.configs.recommended,
  { rules: { eqeqeq: "error", "no-var": "error", "prefer-const": "error" } },
  { ignores: [PLAYGROUND], languageOptions: { globals: globals.node } },
  {
    files: [`${PLAYGROUND}/*.js`],
    languageOptions: { globals: globals.browser },
    rules: {
      // A guest's text stays text, and the key stays in memory.
      "no-restricted-properties": ["error", ...[...PARSES_HTML, "cookie"].map((property) => ({ property }))],
      "no-restricted-globals": ["error", "localStorage", "sessionStorage", "indexedDB"],
    },
  },
];
