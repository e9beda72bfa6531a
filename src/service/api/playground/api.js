// The client of the HTTP API. It alone holds the key, and it tracks the sandboxes that the page made.

/**
 * @typedef {{name: string, version: string}} Language
 * @typedef {{name: string, limits: {timeout: string, memory: string}, allow_hosts: string[],
 *   allow_registries: boolean}} Policy
 * @typedef {{path: string, content: string}} SourceFile
 * @typedef {{denials: {kind: string, name: string, count: number}[],
 *   notes: {text: string, advice: string | null}[]}} Refusals
 * @typedef {{namespaces: string[] | null, landlock_abi: number | null, seccomp: boolean | null,
 *   cgroup: string | null}} Enforced
 * @typedef {Refusals & {status: string, stage: string, exit_code: number | null, signal: number | null,
 *   stdout: string, stderr: string, duration_ms: number, enforced: Enforced, compile?: RunResult,
 *   usage: {cpu_ms: number | null, peak_memory_bytes: number | null}}} RunResult
 * @typedef {{text: string, html?: string, svg?: string, png?: string, jpeg?: string, markdown?: string,
 *   latex?: string, json?: unknown}} Display
 * @typedef {Refusals & {status: string, value: Display | null, error: {traceback: string} | null,
 *   duration_ms: number, truncated: boolean, state_lost: boolean}} CellResult
 * @typedef {{body?: object | string, signal?: AbortSignal, keepalive?: boolean, accept?: string}} Options
 */

/** An error that the service answered with. */
export class ApiError extends Error {
  /** @param {{code: string, message: string}} error */
  constructor({ code, message }) {
    super(message);
    this.code = code;
  }
}

export class Api {
  #key;
  /** @type {Set<string>} */
  #sandboxes = new Set();
  #isClosed = false;

  /** @param {string} key */
  constructor(key) {
    this.#key = key;
  }

  /**
   * @param {string} method
   * @param {string} path
   * @param {Options} options A `body` that is a string is sent as it is.
   */
  async #fetch(method, path, { body, signal, keepalive, accept = "application/json" }) {
    const response = await fetch(`v1/${path}`, {
      method,
      headers: { Authorization: `Bearer ${this.#key}`, Accept: accept },
      body: typeof body === "object" ? JSON.stringify(body) : body,
      cache: "no-store",
      credentials: "omit",
      signal,
      keepalive,
    }).catch((cause) => {
      throw new Error("The service cannot be reached", { cause });
    });
    if (response.ok) return response;
    // A proxy's error may not be JSON.
    const answer = await response.json().catch(() => null);
    throw answer?.error?.message ? new ApiError(answer.error) : new Error(`HTTP status ${response.status}`);
  }

  /**
   * @param {string} method
   * @param {string} path
   * @param {Options} [options]
   * @returns {Promise<any>} The answer's JSON, if it has any.
   */
  async request(method, path, options = {}) {
    const text = await (await this.#fetch(method, path, options)).text();
    return text ? JSON.parse(text) : null;
  }

  /**
   * Follows server-sent events. `EventSource` cannot send the key.
   * @param {string} method
   * @param {string} path
   * @param {Options} options
   * @param {(name: string, data: any) => void} onEvent
   * @returns {Promise<any>} The data of the `result` event.
   */
  async stream(method, path, options, onEvent) {
    const response = await this.#fetch(method, path, { ...options, accept: "text/event-stream" });
    let name = "";
    for await (const line of lines(response)) {
      if (line.startsWith("event:")) name = line.slice("event:".length).trim();
      if (!line.startsWith("data:")) continue;
      const data = JSON.parse(line.slice("data:".length));
      if (name === "result") return data;
      if (name === "error") throw new ApiError(data.error);
      onEvent(name, data);
    }
    throw new Error("The connection ended before the result");
  }

  /**
   * It takes no signal, because an aborted request could leave a sandbox whose id nobody knows.
   * @param {object} fields
   * @returns {Promise<string>} The sandbox's path.
   */
  async createSandbox(fields) {
    const { id } = await this.request("POST", "sandboxes", {
      body: { ...fields, labels: { client: "playground" } },
    });
    const sandbox = `sandboxes/${id}`;
    this.#sandboxes.add(sandbox);
    if (!this.#isClosed) return sandbox;
    await this.deleteSandbox(sandbox);
    throw new Error("The key was forgotten");
  }

  /**
   * Never fails: `close` tries again, and the service stops an idle sandbox in the end.
   * @param {string} sandbox
   */
  async deleteSandbox(sandbox) {
    if (!this.#sandboxes.delete(sandbox)) return;
    // With `keepalive`, the request outlives the page.
    await this.request("DELETE", sandbox, { keepalive: true }).catch((error) => {
      if (error.code !== "not_found") this.#sandboxes.add(sandbox);
    });
  }

  /** Deletes the page's sandboxes, and any that is still being made. */
  close() {
    this.#isClosed = true;
    for (const sandbox of this.#sandboxes) this.deleteSandbox(sandbox);
  }
}

/** @param {Response} response */
async function* lines(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let partial = "";
  while (reader) {
    // A broken connection ends the lines, and the caller then misses its result.
    const { value } = await reader.read().catch(() => ({ value: undefined }));
    if (value === undefined) return;
    const pieces = value.split("\n");
    pieces[0] = partial + pieces[0];
    partial = pieces.pop() ?? "";
    yield* pieces;
  }
}
