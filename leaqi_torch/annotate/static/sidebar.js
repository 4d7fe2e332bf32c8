// What surrounds the card: progress, the labels, earlier answers and the box for trying the model.

import { $, createElement, setColor, updateChildren } from "./dom.js";
import { createMark } from "./passage.js";
import { createLatestRequest, post, state } from "./session.js";

const [PAGE_SIZE, DEBOUNCE_MS, MAX_TEXT_LENGTH] = [5, 250, 10_000];
const fetchHistory = createLatestRequest("history");
let [historyLimit, historyKey, wasLearning] = [PAGE_SIZE, "", false];
let trialTimer, actions;

export function renderSidebar(pageActions) {
  const { status, epoch } = state;
  const { answerCount, advice, labels, isLearning } = status;
  actions = pageActions;
  for (const id of ["activity", "totals", "heuristic", "trend", "quality", "check"]) updateChildren($(id), status[id], () => [status[id]]);
  $("answer-count").textContent = answerCount.toLocaleString("en");
  $("answer-noun").textContent = answerCount === 1 ? "answer" : "answers";
  $("advice").textContent = advice.text;
  updateChildren($("follow-advice"), advice.step, () => (advice.step ? [advice.step === "search" ? "Search" : "Finish…"] : []));
  $("follow-advice").onclick = () => actions[advice.step](advice.label);
  $("start-check").hidden = !status.openCheckCount;
  for (const node of document.querySelectorAll("[data-asking]")) node.hidden = status.phase !== "asking";
  updateChildren($("label-rows"), labels, () => labels.map(createLabelRow));
  const key = JSON.stringify([epoch, status.totals, status.undo, labels, isLearning]);
  if (key !== historyKey) refreshHistory();
  if (wasLearning && !isLearning) scheduleTrial();
  [historyKey, wasLearning] = [key, isLearning];
}

function createLabelRow(label) {
  const { name, exampleCount } = label;
  const createButton = (text, title, onclick) => createElement("button", { ariaLabel: title, title, onclick }, text);
  const cells = [
    setColor(createElement("span", { className: "text", dir: "auto", title: name }, name), state.status.labels, name),
    createElement("span", { className: exampleCount ? "quiet" : "warning" }, exampleCount || "none"),
    createButton("Ask", `Ask more about ${name}`, () => actions.focusOnLabel(name)),
    createButton("Edit", `Edit ${name}`, () => actions.editLabel(label)),
  ];
  return createElement("li", {}, ...cells);
}

async function refreshHistory() {
  const reply = await fetchHistory({ search: $("history-search").value, limit: historyLimit });
  if (!reply) return;
  const createRow = (item) => {
    const text = createElement("span", { className: "text", dir: "auto" }, item.text);
    const caption = setColor(createElement("span", {}, item.caption), state.status.labels, item.label);
    const title = `Revise this answer${item.author ? `, given by ${item.author}` : ""}`;
    return createElement("li", {}, createElement("button", { title, onclick: () => actions.revise(item) }, text, caption));
  };
  updateChildren($("history"), reply.items, () => reply.items.map(createRow));
  $("more-history").hidden = !reply.hasMore;
}

async function tagTrialText() {
  const [whole, all] = [$("try").value, [...$("try").value]];
  const characters = all.slice(0, MAX_TEXT_LENGTH);
  const [limit, length] = [MAX_TEXT_LENGTH, all.length].map((count) => count.toLocaleString("en"));
  const getText = (start, end) => characters.slice(start, end).join("");
  const { spans = [], message = "" } = whole.trim() ? await post("try", { text: getText() }).catch((error) => error) : {};
  if (whole !== $("try").value) return;
  $("try-note").textContent = all.length > MAX_TEXT_LENGTH ? `Only the first ${limit} of these ${length} characters are tagged.` : message;
  const nodes = spans.flatMap(({ start, label, text, score }, index) => {
    const mark = createMark(state.status.labels, label, label, [text]);
    mark.title = `${label}, probability ${score.toFixed(2)}`;
    return [getText(spans[index - 1]?.end, start), mark];
  });
  $("tried").replaceChildren(...nodes, getText(spans.at(-1)?.end));
}

function scheduleTrial() {
  clearTimeout(trialTimer);
  trialTimer = setTimeout(tagTrialText, DEBOUNCE_MS);
}

$("try").oninput = scheduleTrial;
$("history-search").oninput = refreshHistory;
$("more-history").onclick = () => {
  historyLimit += 4 * PAGE_SIZE;
  refreshHistory();
};
