// The Search dialog. It labels only words that have no label, and opens others on the card.

import { $, createElement, formatCount, isUnread, markUnread, updateChildren } from "./dom.js";
import { LabelPicker } from "./labels.js";
import { createLatestRequest, send, state } from "./session.js";

const [DEBOUNCE_MS, PAGE_SIZE, SIMILAR_COUNT] = [150, 50, 8];
const [fetchMentions, fetchSimilar] = ["mentions", "similar"].map(createLatestRequest);
let label = null;
let mentions = null; // with the phrase that they are for
let proposals = [];
let rejected = new Set();
let limit = PAGE_SIZE;
let timer, openMention;

export const searchLabels = new LabelPicker("search-labels", (name) => {
  label = name;
  renderSearch();
});

export async function refreshSearch(withProposals = true) {
  const phrase = $("phrase").value.trim();
  const reply = await fetchMentions({ phrase, limit });
  if (!reply || phrase !== $("phrase").value.trim()) return;
  mentions = phrase ? { ...reply, phrase } : null;
  renderSearch();
  const similar = withProposals && (await fetchSimilar({ phrase, limit: SIMILAR_COUNT + rejected.size }));
  if (similar) setProposals(similar.items.filter(({ text }) => !rejected.has(text)));
}

function setProposals(items) {
  proposals = items;
  markUnread($("similar"));
  renderSearch();
}

function renderSearch() {
  const name = label ?? "no label";
  searchLabels.render(label);
  $("results").hidden = !mentions;
  if (!mentions) return;
  const { items, count, unlabelledCount, maxCount } = mentions;
  const which = unlabelledCount > maxCount ? "the first" : unlabelledCount < count ? "the other" : "all";
  $("mention-count").textContent = formatCount(count, "mention");
  $("label-all").hidden = !unlabelledCount;
  $("label-all").firstChild.textContent = `Label ${which} ${Math.min(unlabelledCount, maxCount)} as ${name} `;
  $("more-mentions").hidden = items.length === count || items.length >= maxCount;
  const createButton = (item) => {
    const onclick = () => (item.labels ? openMention(item, label) : labelMention(item, false));
    return createElement("button", { disabled: item.labels === name, onclick }, item.labels ? "Replace…" : "Label");
  };
  updateChildren($("mentions"), [items, label], () => items.map((item) => createRow(item, createButton(item))));
  $("verdicts").hidden = !proposals.length;
  $("accept-similar").firstChild.textContent = `Accept as ${name} `;
  updateChildren($("similar"), proposals, () => proposals.map((item) => createRow(item)));
}

function createRow(item, ...buttons) {
  const properties = { className: "text", dir: "auto", title: "Open this sentence", onclick: () => openMention(item) };
  const line = createElement("button", properties, item.before, createElement("b", {}, item.text), item.after);
  return createElement("li", {}, line, createElement("span", { className: "quiet" }, item.labels), ...buttons);
}

async function saveLabels(action, body) {
  const isSaved = await send(action, body);
  $("search-dialog").focus();
  await refreshSearch(false);
  return isSaved;
}

const labelMention = ({ start, end }, isQuery) => saveLabels("label-one", { marks: [{ start, end, label }], isQuery });

async function judgeProposal(isAccepted) {
  const [first, ...rest] = proposals;
  if (!first || isUnread($("similar")) || state.isBusy) return;
  setProposals(rest);
  if (!isAccepted) rejected.add(first.text);
  const hasFailed = isAccepted && !(await labelMention(first, true));
  if (hasFailed || !rest.length) refreshSearch();
}

export const searchCommands = {
  a: () => mentions?.unlabelledCount && saveLabels("label-all", { phrase: mentions.phrase, label: label ?? "" }),
  y: () => judgeProposal(true),
  n: () => judgeProposal(false),
  f() {
    $("phrase").focus();
    $("phrase").select();
  },
};

/** `onOpen` takes a mention to show on the card, and the label to give it, if any. */
export function openSearch(onOpen, preferredLabel) {
  const names = state.status.labels.map(({ name }) => name);
  [openMention, label] = [onOpen, [preferredLabel, label, names[0]].find((name) => names.includes(name))];
  [mentions, proposals] = [null, []];
  $("search-dialog").showModal();
  searchCommands.f();
  renderSearch();
  refreshSearch();
}

$("phrase").oninput = () => {
  [limit, rejected, proposals, mentions] = [PAGE_SIZE, new Set(), [], null];
  renderSearch();
  clearTimeout(timer);
  timer = setTimeout(refreshSearch, DEBOUNCE_MS);
};
$("phrase").onkeydown = ({ key, isComposing }) => void (key === "Enter" && !isComposing && $("search-dialog").focus());
$("more-mentions").onclick = () => {
  limit += 4 * PAGE_SIZE;
  refreshSearch(false);
};
