// Renders an editor's text, and lets a mouse or a finger work on it.

import { $, createElement, setColor, updateChildren } from "./dom.js";
import { contains, overlaps } from "./editor.js";

const RIGHT_TO_LEFT = /[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;
const [CAPTION_PX, MAX_DISTANCE_PX, MIN_DRAG_PX] = [20, 24, 6];

const getDirection = (text) => (!/\p{L}/u.test(text) ? "" : RIGHT_TO_LEFT.test(text) ? "rtl" : "ltr");
const getPieces = () => [...$("sentence").querySelectorAll(".piece")];
let drag = null;

/** A plain tag's box has no direction of its own, so the wrapper gives it that of its word. */
export function createMark(labels, label, caption, children) {
  const mark = setColor(createElement("mark", {}, createElement("span", {}, ...children)), labels, label);
  mark.dataset.caption = caption;
  return createElement("span", { className: getDirection(mark.textContent) }, mark);
}

/** The text is cut into pieces, each of which is wholly inside or outside every range. */
export function renderPassage(editor, answer, labels) {
  const { card, selection, visibleSpans, hasSpans, isQuestion } = editor;
  const ranges = [...card.words, ...visibleSpans, selection, card.target];
  const cuts = [...new Set(ranges.flatMap(({ start, end }) => [start, end]))].sort((a, b) => a - b);
  const pieces = cuts.slice(1).map((end, index) => ({ start: cuts[index], end }));
  const createPiece = (range) => {
    const isLineBreak = range.end === card.sentence.start || range.start === card.sentence.end;
    const text = editor.getText(range);
    const node = createElement("span", { className: "piece", range }, isLineBreak && !text.trim() ? "\n" : text);
    node.classList.toggle("context", !overlaps(card.sentence, range));
    node.classList.toggle("asked", isQuestion && card.kind !== "check" && contains(card.target, range));
    node.classList.toggle("outside", !editor.isSentence && answer.outside.some((other) => contains(other, range)));
    node.classList.toggle("selected", contains(selection, range));
    const createHandle = (side) => createElement("span", { className: `handle ${side}`, side });
    const handles = ["start", "end"].map((side) => hasSpans && selection[side] === range[side] && createHandle(side));
    return [handles[0], node, handles[1]].filter(Boolean);
  };
  const createNodes = (range) => {
    const span = visibleSpans.find((other) => contains(other, range));
    if (!span) return createPiece(range);
    if (span.start < range.start) return [];
    const caption = `${span.label ?? "no label"}${span.source === "rule" ? " · rule" : ""}`;
    const node = createMark(labels, span.label, caption, pieces.filter((p) => contains(span, p)).flatMap(createPiece));
    node.firstChild.classList.add(answer.spans.includes(span) ? "included" : span.source);
    node.firstChild.classList.toggle("current", span === editor.selectedSpan);
    return node;
  };
  // Most words decide, since a Hebrew sentence may begin with an English name.
  const directions = card.words.map((word) => getDirection(editor.getText(word))).filter(Boolean);
  const surplus = 2 * directions.filter((direction) => direction === "rtl").length - directions.length;
  $("sentence").dir = surplus ? (surplus > 0 ? "rtl" : "ltr") : (directions[0] ?? "ltr");
  const data = [card.text, card.target, card.sentence, pieces, visibleSpans, selection, answer, editor.isSentence];
  updateChildren($("sentence"), [data, labels.map(({ name }) => name)], () => pieces.flatMap(createNodes));
}

/** Where a range is, with its captions, relative to the part of the passage that is on screen. */
export function measureRange(range) {
  const boxes = getPieces().filter((node) => overlaps(node.range, range)).map((node) => node.getBoundingClientRect());
  const [top, bottom] = [Math.min(...boxes.map((box) => box.top)) - CAPTION_PX, Math.max(...boxes.map((box) => box.bottom))];
  const view = $("passage").getBoundingClientRect();
  const [above, below] = [Math.max(view.top, 0) - top, bottom - Math.min(view.bottom, innerHeight)];
  return { above, below, isVisible: above <= 1 && below <= 1, fits: bottom - top <= view.height };
}

/** Centre a range, or show its start if it is too tall. Unless `isForced`, only if it is hidden. */
export function scrollToRange(range, isForced) {
  if (!isForced && (drag || measureRange(range).isVisible)) return;
  $("card").scrollIntoView({ block: "nearest" });
  const { above, below, fits } = measureRange(range);
  $("passage").scrollTop += fits ? (below - above) / 2 : -above;
}

/** `edit` calls a function with the current editor. A finger only taps or drags a handle. */
export function listenToPointer(edit) {
  $("passage").addEventListener("pointerdown", (event) => {
    const { side } = event.target;
    const box = event.target.getBoundingClientRect();
    const lift = side ? event.clientY - (box.top + box.bottom) / 2 : 0; // a handle hangs below its line
    const anchor = event.button === 0 ? findCharacter(event.clientX, event.clientY - lift) : null;
    drag = anchor === null ? null : { side, lift, anchor, x: event.clientX, y: event.clientY, hasMoved: false };
    if (drag) $("passage").setPointerCapture(event.pointerId);
  });
  addEventListener("pointermove", (event) => {
    if (drag) drag.hasMoved ||= Math.hypot(event.clientX - drag.x, event.clientY - drag.y) > MIN_DRAG_PX;
    if (!drag?.hasMoved || (event.pointerType === "touch" && !drag.side)) return;
    const { side, anchor, lift } = drag;
    const offset = findCharacter(event.clientX, event.clientY - lift);
    if (offset === null) return;
    edit((editor) => {
      const findSegment = (precision, index) => editor.getSegments(precision).find(({ end }) => index < end);
      const isInsideWord = side || findSegment("word", anchor) === findSegment("word", offset);
      const precision = event.altKey ? "character" : isInsideWord ? "part" : "word";
      const [first, last] = [anchor, offset].sort((a, b) => a - b).map((index) => findSegment(precision, index));
      if (side) editor.moveEdge(side, findSegment(precision, offset)[side]);
      else editor.drawSelection({ start: first.start, end: last.end });
    });
  });
  addEventListener("pointerup", (event) => {
    const { side, anchor, hasMoved } = drag ?? {};
    const isClick = drag && !hasMoved;
    if (isClick || (drag && !side && event.pointerType !== "touch")) {
      edit((editor) => {
        const edge = anchor < editor.selection.start ? "start" : "end";
        if (isClick && event.shiftKey) editor.moveEdge(edge, editor.card.words.find(({ end }) => anchor < end)[edge]);
        else if (isClick) editor.select(anchor);
        editor.confirmGuess();
      });
    }
    drag = null;
  });
  addEventListener("pointercancel", () => (drag = null));
}

/** The offset of the nearest character that is not a space, since a drag often starts in a gap. */
function findCharacter(x, y) {
  const getDistance = ({ left, right, top, bottom }) =>
    Math.hypot(Math.max(left - x, 0, x - right), Math.max(top - y, 0, y - bottom));
  let [nearest, minDistance] = [null, MAX_DISTANCE_PX];
  for (const node of getPieces().filter((piece) => getDistance(piece.getBoundingClientRect()) < MAX_DISTANCE_PX)) {
    const range = new Range();
    [...node.textContent].reduce((index, character, count) => {
      range.setStart(node.firstChild, index);
      range.setEnd(node.firstChild, index + character.length);
      const distance = character.trim() ? Math.min(...[...range.getClientRects()].map(getDistance)) : Infinity;
      if (distance < minDistance) [nearest, minDistance] = [node.range.start + count, distance];
      return index + character.length;
    }, 0);
  }
  return nearest;
}
