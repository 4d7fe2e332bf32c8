// The tab's state, and the requests that synchronise it with the server, one at a time.

import { $, markUnread, showMessage } from "./dom.js";
import { Editor, isSameRange } from "./editor.js";

const [FAST_POLL_MS, POLL_MS, SLOW_REPLY_MS, TIMEOUT_MS] = [100, 500, 2500, 60_000];
const SAVING_ACTIONS = ["answer", "skip", "revise", "label-one", "label-all"];
const NO_REPLY = "The server is not answering. If it has stopped, run the same command, and this tab will continue.";

// The tab's id is in storage only between two loads, so a duplicate of the tab gets its own.
export const author = {
  tab: sessionStorage.getItem("tab") ?? crypto.getRandomValues(new Uint32Array(4)).join("-"),
  who: sessionStorage.getItem("who") ?? localStorage.getItem("who") ?? "",
};
sessionStorage.setItem("who", author.who);
addEventListener("pageshow", () => sessionStorage.removeItem("tab"));
addEventListener("pagehide", () => {
  sessionStorage.setItem("tab", author.tab);
  post("leave", {}, { keepalive: true }).catch(() => {});
});

export const state = {
  status: null,
  epoch: "",
  mode: "ask",
  focus: "", // the label to ask about
  question: null, // an editor, which keeps its edits while Search or a revision is open
  revision: null, // the editor of an earlier answer or of a mention
  isBusy: false,
  get editor() {
    return this.revision ?? this.question;
  },
};

let render = () => {};
let polling = Promise.resolve();
let isWaiting = false; // whether the message says so

/** The step that has had no reply. It outlives a reload. */
const pendingStep = {
  get: () => JSON.parse(sessionStorage.getItem("pending")),
  set: (step) => sessionStorage.setItem("pending", JSON.stringify(step)),
};

/** The address is relative, so it has the run's token. An error has a `status` if a reply came. */
export async function post(action, body = {}, options = {}) {
  const request = { method: "POST", headers: { "Content-Type": "application/json" }, ...options };
  let response, text;
  try {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    response = await fetch(`api/${action}`, { ...request, signal, body: JSON.stringify({ ...author, ...body }) });
    text = await response.text();
  } catch {
    throw new Error(NO_REPLY);
  }
  const isJson = response.headers.get("Content-Type") === "application/json";
  const reply = isJson ? JSON.parse(text) : { error: response.statusText };
  if (!response.ok) throw Object.assign(new Error(reply.error), { status: response.status });
  return reply;
}

/** Returns a `post` that gives null for a failure, or for a reply to any but its latest request. */
export function createLatestRequest(action) {
  let latest = 0;
  return async (body) => {
    const id = ++latest;
    const reply = await post(action, body).catch(() => null);
    return id === latest ? reply : null;
  };
}

function requestState(action, body) {
  const { epoch, mode, focus, question, revision } = state;
  const revising = revision ? [{ ...revision.card.target, label: null }] : [];
  return post(action, { epoch, mode, focus, revising, isEdited: Boolean(question?.isEdited), ...body });
}

/** An editor lives as long as its card does, unless that is the `finished` one. */
function applyState({ status, epoch, mode, focus, question, revision }, finished) {
  const getShown = () => JSON.stringify([state.editor?.card.target, state.editor?.getAnswer()]);
  const [names, before] = [status.labels.map(({ name }) => name), getShown()];
  const updateEditor = (editor, card, isQuestion) => {
    const isSame = editor && card && editor.card.text === card.text && isSameRange(editor.card.target, card.target);
    const isValid = isSame && editor.ownSpans.every(({ label }) => label === null || names.includes(label));
    if (!isValid || editor === finished) return card && new Editor(card, status, isQuestion || card.kind === "asked");
    editor.setCard(card);
    return editor;
  };
  state.question = updateEditor(state.question, question, true);
  state.revision = updateEditor(state.revision, revision, false);
  Object.assign(state, { status, epoch, mode, focus });
  if (finished || getShown() !== before) markUnread($("card"));
}

function showWaiting(text) {
  isWaiting = true;
  showMessage(text, true);
}

/** Send an action and show the state that follows. Resolves to whether it succeeded. */
export async function send(action, body = {}, { finished, onError = (text) => showMessage(text, true) } = {}) {
  if (state.isBusy) return false;
  const name = SAVING_ACTIONS.includes(action) ? "Your last answer" : /^(un|re)do$/.test(action) && `The ${action}`;
  const step = name && { name, undo: state.status.undo };
  const timer = setTimeout(showWaiting, SLOW_REPLY_MS, `Waiting for the server.${name ? ` ${name} is not saved yet.` : ""}`);
  const isInDoubt = step && pendingStep.get(); // then a repeated key must not take another step
  state.isBusy = true;
  try {
    await polling;
    if (isInDoubt) return false;
    if (step) pendingStep.set(step);
    const reply = await requestState(action, body);
    if (step) pendingStep.set(null);
    applyState(reply, finished);
    showMessage(reply.message);
    isWaiting = false;
    return true;
  } catch ({ message, status }) {
    if (step && status) pendingStep.set(null);
    isWaiting = false;
    onError(step ? `${name} ${status ? "was not" : "may not have been"} saved. ${message}` : message);
    return false;
  } finally {
    clearTimeout(timer);
    state.isBusy = false;
    render();
  }
}

async function poll() {
  const timer = setTimeout(showWaiting, SLOW_REPLY_MS, "The server is slow to answer. Earlier answers are saved.");
  const [step, { revision }] = [pendingStep.get(), state];
  try {
    const reply = await requestState("state");
    if (state.isBusy || revision !== state.revision) return;
    applyState(reply);
    const isSaved = step?.undo !== reply.status.undo;
    if (step) showMessage(`The server is back. ${step.name} was ${isSaved ? "" : "not "}saved.`, !isSaved);
    else if (isWaiting) showMessage("");
    pendingStep.set(null);
    isWaiting = false;
  } catch ({ message }) {
    if (!state.isBusy && !step) showWaiting(message);
  } finally {
    clearTimeout(timer);
    render();
  }
}

export async function pollUntilFinished(onChange) {
  render = onChange;
  while (state.status?.phase !== "finished") {
    if (!state.isBusy) await (polling = poll());
    const isEager = !state.editor && !isWaiting && state.mode === "ask" && !state.status?.isExhausted;
    await new Promise((resolve) => setTimeout(resolve, isEager ? FAST_POLL_MS : POLL_MS));
  }
}
