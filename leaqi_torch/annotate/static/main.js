// What each key and button does.

import { acceptAnswer, cardLabels, discardEdits, edit, renderCard, restoreEdits, skipQuestion, toggleContext, toggleScope } from "./card.js";
import { openFinishDialog, openLabelDialog } from "./dialogs.js";
import { $, showMessage } from "./dom.js";
import { listenToPointer } from "./passage.js";
import { openSearch, refreshSearch, searchCommands, searchLabels } from "./search.js";
import { author, pollUntilFinished, send, state } from "./session.js";
import { renderSidebar } from "./sidebar.js";

const focusCard = () => document.querySelector("dialog[open]") || $("card").focus({ preventScroll: true });
const setSubject = (mode, focus = "") => send("state", { mode, focus, revising: [] }).then(focusCard);

/** Show a range on the card, with `label` unless that is undefined. The question keeps its edits. */
async function openRevision({ start, end }, isFromSearch = false, label = undefined) {
  if (!(await send("state", { revising: [{ start, end, label: null }] }))) return;
  $("search-dialog").close();
  edit((editor) => {
    editor.isNew = isFromSearch;
    if (!isFromSearch) editor.select(start);
    if (label !== undefined) editor.setLabel(label);
  });
  focusCard();
}

/** A step from Search leaves the card as it is, unless the step was an answer on it. */
async function takeStep(action) {
  const entry = state.status[action];
  if (entry === null) showMessage(`This tab has nothing to ${action}.`);
  else await send(action, { entry, ...($("search-dialog").open ? {} : { revising: [] }) });
  if ($("search-dialog").open) refreshSearch();
}

function undoOnCard() {
  if (!state.editor?.isEdited && !state.revision) return takeStep("undo");
  showMessage(state.editor.isEdited ? "Took back your changes, which were not saved." : "Left that answer as it was.");
  discardEdits();
}

const actions = {
  search: (label) => openSearch((mention, name) => openRevision(mention, true, name), label),
  finish: openFinishDialog,
  revise: (range) => openRevision(range),
  editLabel: openLabelDialog,
  focusOnLabel: (name) => setSubject("ask", name),
};

const createArrowCommand = (direction) => (event) => {
  const [side, precision] = [event.shiftKey ? "start" : "end", event.altKey ? "character" : "word"];
  edit((editor) => editor.stepEdge(side, $("sentence").dir === "rtl" ? -direction : direction, precision));
};

const cardCommands = {
  enter: acceptAnswer,
  w: toggleScope,
  s: skipQuestion,
  u: undoOnCard,
  r: () => restoreEdits() || takeStep("redo"),
  c: toggleContext,
  l: () => state.editor && cardLabels.openFilter(),
  n: () => openLabelDialog({}),
  f: () => actions.search(),
  v: () => setSubject("review"),
  "?": () => $("help-dialog").showModal(),
  " ": () => edit((editor) => editor.confirmGuess()),
  escape: discardEdits,
  backspace: () => edit((editor) => editor.omitSelection()),
  arrowleft: createArrowCommand(-1),
  arrowright: createArrowCommand(1),
  arrowup: () => edit((editor) => editor.moveSelection(-1)),
  arrowdown: () => edit((editor) => editor.moveSelection(1)),
};
Object.assign(searchCommands, { u: () => takeStep("undo"), r: () => takeStep("redo"), l: () => searchLabels.openFilter() });

addEventListener("keydown", (event) => {
  const dialog = document.querySelector("dialog[open]");
  const [commands, picker] = dialog ? [searchCommands, searchLabels] : [cardCommands, cardLabels];
  if (state.status?.phase !== "asking" || (dialog && dialog !== $("search-dialog")) || !event.key) return;
  // On a layout without Latin letters or digits, a key counts as the one at its position.
  let key = event.key.toLowerCase();
  if (!/^[a-z\d?]$/.test(key)) key = /^(?:Key|Digit)(.)$/.exec(event.code)?.[1].toLowerCase() ?? key;
  if (event.ctrlKey || event.metaKey || (event.altKey && !key.startsWith("arrow"))) return;
  if (event.target.matches("input, textarea") && !event.target.closest("dialog:not([open])")) {
    if (key === "escape") focusCard();
    return;
  }
  const command = /^\d$/.test(key) ? () => picker.typeDigit(key) : Object.hasOwn(commands, key) && commands[key];
  if (!command || (["enter", " "].includes(key) && event.target.matches("button"))) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("arrow")) command(event); // a held key must not answer unseen questions
});

// A double click on any button is one click. After a click, Enter accepts and does not repeat it.
function handleClick(event) {
  if (!event.target.closest("button")) return;
  if (event.detail > 0) focusCard();
  if (event.detail < 2) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("click", handleClick, true);
for (const dialog of document.querySelectorAll("dialog")) {
  dialog.querySelector("[data-close]").onclick = () => dialog.close();
  dialog.onclose = () => document.activeElement.matches("input") || focusCard();
}
for (const button of document.querySelectorAll("[aria-keyshortcuts]")) {
  const commands = button.closest("dialog") ? searchCommands : cardCommands;
  button.onclick = commands[button.getAttribute("aria-keyshortcuts").toLowerCase()];
}
for (const id of ["grow-check", "stop-finetuning"]) $(id).onclick = () => send(id);
$("finish").onclick = openFinishDialog;
$("start-check").onclick = () => setSubject("check");
$("back").onclick = () => (state.revision ? setSubject(state.mode, state.focus) : setSubject("ask"));
$("who").value = author.who;
$("who").onkeyup = ({ key }) => key === "Enter" && focusCard();
$("who").oninput = () => {
  author.who = $("who").value;
  for (const storage of [sessionStorage, localStorage]) storage.setItem("who", author.who);
};
listenToPointer(edit);

let finishError = "";
pollUntilFinished(() => {
  const { status } = state;
  if (!status) return;
  document.body.classList.toggle("plain", !status.hasSpans);
  renderSidebar(actions);
  renderCard();
  if (status.finishError && !finishError) showMessage(`Finish failed, and no answer is lost. ${status.finishError}`, true);
  if (status.phase === "finished") showMessage("");
  ({ finishError } = status);
});
