// The entry point: asks for the key, switches between the tabs, and cleans up when the key is forgotten.

import * as account from "./account.js";
import { Api, ApiError } from "./api.js";
import { byId } from "./dom.js";
import { message } from "./format.js";
import * as notebook from "./notebook.js";
import * as program from "./program.js";
import { tabList } from "./tabs.js";

const login = byId("login", HTMLFormElement);
const key = byId("key", HTMLInputElement);
const errorText = byId("login-error", HTMLElement);
const views = byId("views", HTMLElement);
const forgetButton = byId("forget", HTMLElement);
const panels = ["program", "notebook", "account"].map((id) => byId(id, HTMLElement));

/** @type {Api | null} */
let api = null;

const selectView = tabList(views, (selected) => {
  panels.forEach((panel, index) => (panel.hidden = !api || index !== selected));
  if (api && panels[selected].id === "account") account.refresh(api);
});

/** @param {Api | null} client */
function setApi(client) {
  api = client;
  key.value = errorText.textContent = "";
  login.hidden = Boolean(api);
  views.hidden = forgetButton.hidden = !api;
  selectView(0);
  (api ? byId("program-tab", HTMLElement) : key).focus();
}

async function connect() {
  const client = new Api(key.value.trim());
  errorText.replaceChildren();
  try {
    const [{ languages }, { policies }] = await Promise.all(
      ["languages", "policies"].map((path) => client.request("GET", path)),
    );
    // The form was sent twice.
    if (api) return;
    program.open(client, languages, policies);
    notebook.open(client, policies);
    setApi(client);
  } catch (error) {
    // The API's message for this is about a header.
    const isRefused = error instanceof ApiError && error.code === "unauthorized";
    errorText.textContent = isRefused ? "The service does not know this key." : message(error);
  }
}

function forget() {
  api?.close();
  for (const view of [program, notebook, account]) view.close();
  setApi(null);
}

login.addEventListener("submit", (event) => {
  event.preventDefault();
  connect();
});
forgetButton.addEventListener("click", forget);
byId("refresh", HTMLElement).addEventListener("click", () => api && account.refresh(api));
// This also keeps the key out of the back/forward cache.
addEventListener("pagehide", forget);
