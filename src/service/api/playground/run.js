// One run of a program: a background process in a sandbox of its own, which is deleted at the end.

/** @import { Api, RunResult, SourceFile } from "./api.js" */

/** The page is no terminal emulator, so it asks programs for plain text. */
const TERMINAL = { terminal: { rows: 24, columns: 80 }, env: { TERM: "dumb", NO_COLOR: "1" } };

export class Run {
  #api;
  #abort = new AbortController();
  /** The process's path, once it has started. */
  #process = "";
  /** @type {Promise<unknown>} */
  #lastInput = Promise.resolve();
  isStopped = false;

  /**
   * @param {Api} api
   * @param {{language: string, policy: string, files: SourceFile[], hasTerminal: boolean}} job
   */
  constructor(api, job) {
    this.#api = api;
    this.job = job;
  }

  /**
   * @param {(name: string, data: any) => void} onEvent
   * @returns {Promise<RunResult>}
   */
  async execute(onEvent) {
    const { language, policy, files, hasTerminal } = this.job;
    const { signal } = this.#abort;
    const sandbox = await this.#api.createSandbox({ policy });
    try {
      // A job's files are outside its working directory, where a program would look for its data.
      for (const { path, content } of files) {
        const target = `${sandbox}/files?${new URLSearchParams({ path })}`;
        await this.#api.request("PUT", target, { body: content, signal });
      }
      const body = { language, files, ...(hasTerminal && TERMINAL) };
      const { id } = await this.#api.request("POST", `${sandbox}/processes`, { body, signal });
      this.#process = `${sandbox}/processes/${id}`;
      return await this.#api.stream("GET", `${this.#process}/output`, { signal }, onEvent);
    } finally {
      await this.#api.deleteSandbox(sandbox);
    }
  }

  /**
   * Each request waits for the one before, so that input keeps its order.
   * @param {{data?: string, eof?: boolean}} body
   */
  sendInput(body) {
    const send = () => this.#api.request("POST", `${this.#process}/stdin`, { body });
    return (this.#lastInput = this.#lastInput.then(send, send));
  }

  /** A process that has started still gives its result. */
  stop() {
    this.isStopped = true;
    if (this.#process) this.#api.request("DELETE", this.#process).catch(() => this.abort());
    else this.abort();
  }

  abort() {
    this.#abort.abort();
  }
}
