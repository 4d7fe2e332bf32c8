// The card: a question or a revision, or else the reason why there is none.

import { $, createElement, isUnread, markUnread, showMessage, updateChildren } from "./dom.js";
import { Editor, overlaps } from "./editor.js";
import { LabelPicker, MAX_FEW_LABELS } from "./labels.js";
import { measureRange, renderPassage, scrollToRange } from "./passage.js";
import { post, send, state } from "./session.js";

export const cardLabels = new LabelPicker("labels", (name) => edit((editor) => editor.setLabel(name)), getLikelihoods);
let rendered = null;

function getLikelihoods() {
  const [{ card, selection }, sums] = [state.editor, new Map()];
  const starts = card.words.filter((word) => overlaps(word, selection)).map(({ start }) => start);
  for (const [start, name, probability] of card.likelihoods) {
    if (starts.includes(start)) sums.set(name, (sums.get(name) ?? 0) + probability);
  }
  return sums;
}

export function edit(change) {
  if (!state.editor || state.isBusy) return;
  change(state.editor);
  if (state.editor.isEdited) markUnread($("card"), false);
  renderCard();
  scrollToRange(state.editor.selection);
}

/** Nothing that the person has not marked is saved unless it is in view. */
export async function acceptAnswer() {
  const { editor, revision } = state;
  if ($("accept").disabled || !editor || isUnread($("card"))) return false;
  const { card, isSentence, isNew = false } = editor;
  const { spans, outside } = editor.getAnswer();
  const guesses = spans.filter(({ source }) => source === "guess");
  const ranges = [isSentence ? card.sentence : card.target, ...guesses];
  const range = { start: Math.min(...ranges.map(({ start }) => start)), end: Math.max(...ranges.map(({ end }) => end)) };
  const { isVisible, fits, below } = measureRange(range);
  if (fits ? !isVisible : below > 1) {
    $("card").scrollIntoView({ block: "nearest" });
    if (fits) scrollToRange(range, true);
    else $("passage").scrollTop += 0.7 * $("passage").clientHeight; // it is read a page at a time
    markUnread($("card"));
    return showMessage("Not saved yet: part of this answer was out of view. Check it, and accept again.");
  }
  const marks = [...spans, ...outside].map(({ start, end, label = null }) => ({ start, end, label }));
  const body = { ...card.target, version: card.version, marks, isSentence, isNew, revising: [] };
  return send(revision ? "revise" : "answer", revision ? body : { ...body, isEdited: false }, { finished: editor });
}

export function skipQuestion() {
  if ($("skip").disabled || isUnread($("card"))) return;
  const { card, isSentence } = state.question;
  send("skip", { ...card.target, isSentence }, { finished: state.question });
}

export function toggleScope() {
  if (!$("scope").hidden && !$("scope").disabled) edit((editor) => (editor.isSentence = !editor.isSentence));
  if (state.editor?.isSentence) scrollToRange(state.editor.card.sentence);
}

/** Discard the edits. Without any, leave a revision. */
export function discardEdits() {
  const { editor, status } = state;
  if (!editor || state.isBusy) return;
  const fresh = new Editor(editor.card, status, editor.isQuestion);
  Object.assign(fresh, { isNew: editor.isNew, discarded: editor.isEdited ? editor : editor.discarded });
  state[state.revision ? "revision" : "question"] = state.revision && !editor.isEdited ? null : fresh;
  markUnread($("card"));
  renderCard();
}

const canRestoreEdits = (editor) => Boolean(editor?.discarded && !editor.isEdited);

/** Bring back the edits that were last discarded. Returns whether there were any. */
export function restoreEdits() {
  if (!canRestoreEdits(state.editor)) return false;
  showMessage("Restored your changes, which are not saved yet.");
  edit((editor) => Object.assign(editor, editor.discarded, { card: editor.card, discarded: null }));
  return true;
}

export async function toggleContext() {
  const { editor } = state;
  if (!editor) return;
  const range = { start: editor.card.words[0].start, end: editor.card.words.at(-1).end };
  editor.context = editor.context ? null : await post("context", range).catch(({ message }) => showMessage(message, true));
  renderCard();
  if (editor === state.editor) scrollToRange(editor.selection, true);
}

export function renderCard() {
  const { status, editor, revision, mode, focus } = state;
  const isAsking = status.phase === "asking";
  const isShown = isAsking && Boolean(editor);
  for (const id of ["task", "context"]) $(id).hidden = !isShown;
  $("notice").hidden = isShown;
  $("actions").hidden = !isAsking;
  $("back").hidden = !isAsking || (mode === "ask" && !focus && !revision);
  $("scope").hidden = !isShown || Boolean(revision) || editor.card.kind !== "asked";
  $("accept").disabled = !isShown;
  $("skip").disabled = !isShown || mode === "check" || Boolean(revision);
  $("undo").disabled = status.undo === null && !editor?.isEdited;
  $("redo").hidden = status.redo === null && !canRestoreEdits(editor);
  if (isShown) renderEditor(editor);
  else renderNotice();
}

function renderEditor(editor) {
  const { status, revision, mode, focus } = state;
  const { card, context, selectedSpan, isSentence } = editor;
  const answer = editor.getAnswer();
  const question = isSentence ? "Is this whole sentence right?" : `What is “${editor.getText(card.target)}” here?`;
  const check = status.hasSpans ? "Check: mark every span in this sentence" : "Check: label every word";
  const purpose = revision ? "Revising" : mode === "review" ? "Review" : focus && `About ${focus}`;
  const isEarlier = revision && !editor.isNew && !editor.isQuestion;
  $("prompt").textContent = [purpose, card.kind === "check" ? check : isEarlier ? "an earlier answer" : question].filter(Boolean).join(" · ");
  $("note").textContent = [card.note, context?.record].filter(Boolean).join(" · ");
  for (const id of ["before", "after"]) $(id).textContent = (context ?? card)[id];
  $("context").ariaPressed = Boolean(context);
  $("scope").firstChild.textContent = isSentence ? "One span " : "Whole sentence ";
  $("replaces").textContent = answer.replaced.length ? `Replaces ${quoteSpans(editor, answer.replaced).join("; ")}. ` : "";
  $("accept").disabled = editor.needsLabel || !answer.isComplete || !(answer.spans.length + answer.outside.length);
  $("saves").textContent = $("accept").disabled ? describeMissing(editor, answer) : describeAnswer(editor, answer);
  cardLabels.current = selectedSpan?.label;
  cardLabels.render();
  const isFew = status.labels.length <= MAX_FEW_LABELS;
  const described = status.labels.filter(({ name, description }) => description && (isFew || name === selectedSpan?.label));
  $("description").classList.toggle("single", !isFew);
  updateChildren($("description"), described, () =>
    described.map(({ name, description }) => createElement("span", {}, createElement("b", {}, name), ` ${description}`)),
  );
  renderPassage(editor, answer, status.labels);
  $("scope").disabled = !measureRange(card.sentence).fits;
  if (isSentence && card.kind !== "check" && $("scope").disabled) {
    editor.isSentence = false;
    renderEditor(editor);
  }
  if (editor !== rendered) scrollToRange(editor.isSentence ? card.sentence : editor.selection, true);
  rendered = editor;
}

function quoteSpans(editor, spans) {
  const groups = Map.groupBy(spans, ({ label }) => label ?? "no label");
  return [...groups].map(([label, group]) => `${group.map((span) => `“${editor.getText(span)}”`).join(", ")} as ${label}`);
}

function describeAnswer(editor, { spans, outside }) {
  const listed = outside.filter((range) => !(editor.isSentence && overlaps(range, editor.card.sentence)));
  const rest = listed.length < outside.length ? ["the sentence's unmarked words as no label"] : [];
  return `Saves ${[...quoteSpans(editor, [...spans, ...listed]), ...rest].join("; ")}`;
}

function describeMissing(editor, { outside, isComplete }) {
  const source = isComplete && editor.selectedSpan?.source;
  if (source === "rule") return `A binding rule has settled “${editor.getText(editor.selection)}”`;
  if (source === "saved") return "Nothing has changed yet";
  const range = isComplete || editor.needsLabel ? editor.selection : outside[0];
  return `Choose a label for “${editor.getText(range)}”`;
}

function renderNotice() {
  const { status, mode } = state;
  const [, share] = status.progress;
  [$("prompt").textContent, $("reason").textContent] = getNotice(state);
  $("note").textContent = "";
  $("progress").hidden = !/^fin(ishing|etuning)$/.test(status.phase);
  if (share === null) $("progress").removeAttribute("value");
  else $("progress").value = share;
  $("stop-finetuning").hidden = status.phase !== "finetuning" || share === 1;
  $("stop-finetuning").disabled = !status.shouldFinetune;
  $("grow-check").hidden = status.phase !== "asking" || mode !== "check" || !status.openCheckCount;
  updateChildren($("summary"), status.summary, () =>
    (status.summary ?? []).flatMap(([term, text]) => [createElement("dt", {}, term), createElement("dd", {}, text)]),
  );
}

function getNotice({ status, mode, focus }) {
  const { phase, progress, isExhausted, hasModel, spentLabels, openCheckCount } = status;
  if (phase === "starting") return ["Starting", "Reading your text. The first question is on its way."];
  if (phase === "finished") return ["Finished", ""];
  if (phase !== "asking") return [phase === "finishing" ? "Finishing" : "Fine-tuning", progress[0]];
  if (mode === "check") return ["Check", `No reserved sentence is left${openCheckCount ? "" : ", and the text can spare no more"}.`];
  if (mode === "review" && hasModel) return ["Review", "That is all: no other answer is in doubt."];
  if (focus && spentLabels.includes(focus)) return [`About ${focus}`, "No word is left to ask about."];
  if (isExhausted && !focus) return ["No questions left", "Press Finish to save the tagger."];
  return ["One moment", "Choosing the next questions."];
}
