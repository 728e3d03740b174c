// A draft on the server, and the edits that are on their way to it.

import { get, mayHoldSecret, post } from "./api.js";

const TYPING_MILLISECONDS = 250;

export class Draft {
  #waiting = new Map(); // by what each edit is about, so that a later one replaces an earlier
  #sending = Promise.resolve();
  #timer;
  listeners = []; // Each is called after every answer.
  refusals = new Map(); // by the same names: the edits that the server would not make
  view;

  constructor(id) {
    this.path = `drafts/${id}`;
  }

  // Edits that a reload overtook are sent first.
  async load(signal) {
    this.view = await get(this.path, signal);
    this.#waiting = new Map(JSON.parse(sessionStorage.getItem(this.path)));
    await this.flush();
  }

  // A field keeps what the user typed for as long as the server does not have it.
  isBehind(name) {
    return this.#waiting.has(name) || this.refusals.has(name);
  }

  typed(name, edit, { secret = false } = {}) {
    this.#waiting.set(name, { edit, secret: secret || mayHoldSecret(JSON.stringify(edit)) });
    this.#remember();
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.flush(), TYPING_MILLISECONDS);
  }

  // Makes an edit at once. It is not repeated after a reload, since adding or removing twice would do harm.
  async change(edit) {
    await this.flush();
    const view = await post(this.path, edit);
    this.refusals.clear();
    this.show(view);
    if (view.refusal) throw new Error(view.refusal);
  }

  flush() {
    clearTimeout(this.#timer);
    const send = () => this.#sendAll();
    this.#sending = this.#sending.then(send, send);
    return this.#sending;
  }

  // Shows what another tab or another program has changed. It takes its turn, so that no older answer follows a newer.
  refresh() {
    const fetchView = async () => this.show(await get(this.path));
    this.#sending = this.flush().then(fetchView);
    return this.#sending;
  }

  show(view) {
    this.view = view;
    this.listeners.forEach((listener) => listener(view));
  }

  async #sendAll() {
    while (this.#waiting.size) {
      const [[name, waiting]] = this.#waiting;
      const view = await post(this.path, waiting.edit);
      if (this.#waiting.get(name) === waiting) this.#waiting.delete(name);
      if (name === "text" && !view.refusal) this.refusals.clear();
      if (view.refusal) this.refusals.set(name, view.refusal);
      else this.refusals.delete(name);
      this.#remember();
      this.show(view);
    }
  }

  #remember() {
    sessionStorage.setItem(this.path, JSON.stringify([...this.#waiting].filter(([, { secret }]) => !secret)));
  }
}
