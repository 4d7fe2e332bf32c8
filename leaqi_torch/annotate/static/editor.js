// A card's unsaved edits, and the answer that they make. It knows nothing of the DOM.
//
// Ranges are {start, end} in characters. A span adds a label and a source: "saved", "rule",
// "guess" or "own". The selection is only a cursor: the answer never depends on it.

export const overlaps = (a, b) => a.start < b.end && b.start < a.end;
export const contains = (a, b) => a.start <= b.start && b.end <= a.end;
export const isSameRange = (a, b) => a.start === b.start && a.end === b.end;
const overlapsAny = (ranges, range) => ranges.some((other) => overlaps(other, range));
const createOwn = ({ start, end }, label) => ({ start, end, label, source: "own" });

const GRAPHEMES = new Intl.Segmenter();
// Runs of digits or of letters. Scripts without case attach particles, so any letter may be a part.
const PARTS = /\p{Nd}+|[\p{Lu}\p{M}]+[\p{Ll}\p{M}]*|[\p{Ll}\p{M}]+|\p{Lo}\p{M}*/gu;

export class Editor {
  /** `status` has the project's settings. A question's target is always part of its answer. */
  constructor(card, status, isQuestion) {
    Object.assign(this, { isQuestion, hasSpans: status.hasSpans, isEdited: false });
    this.setCard(card);
    this.ownSpans = card.draft.filter(({ label }) => label).map((span) => createOwn(span, span.label));
    this.omitted = [];
    const size = card.words.filter((word) => overlaps(word, card.sentence)).length;
    const isShort = isQuestion && card.kind === "asked" && size <= status.maxSentenceSize;
    this.isSentence = card.kind === "check" || (card.wasSentence ?? isShort);
    if (card.draft.length) this.omitted = this.getAnswer().outside.filter((range) => !overlapsAny(card.draft, range));
    this.selection = card.target;
    if (isQuestion) this.select(card.target.start);
  }

  /** Take the server's newer state of the same card. The edits stay. */
  setCard(card) {
    Object.assign(this, { card, characters: [...card.text] });
  }

  getText({ start, end }) {
    const origin = this.card.words[0].start;
    return this.characters.slice(start - origin, end - origin).join("");
  }

  /** The spans that no later one overlaps, in order. */
  get visibleSpans() {
    const visible = [];
    for (const span of [...this.card.spans, ...this.ownSpans].reverse()) {
      if (!overlapsAny(visible, span)) visible.push(span);
    }
    return visible.sort((a, b) => a.start - b.start);
  }

  get selectedSpan() {
    return this.visibleSpans.find((span) => isSameRange(span, this.selection));
  }

  /** Whether a range was drawn and has no label yet. Nothing can be saved until it has. */
  get needsLabel() {
    return Boolean(this.selection.isDrawn && !this.selectedSpan);
  }

  /** All that would be saved: `spans`, the `outside` ranges, and the saved spans `replaced`. */
  getAnswer() {
    const { words, target, sentence, kind } = this.card;
    const visible = this.visibleSpans;
    const saved = this.card.spans.filter(({ source }) => source === "saved");
    const unknown = words.filter((word) => !word.isKnown && overlaps(word, sentence));
    const isAsked = this.isQuestion && kind !== "check";
    // A word is stored whole, and so is each span on it, which may reach further words.
    let ranges = [...this.ownSpans, ...(isAsked ? [target] : []), ...(this.isSentence ? unknown : [])];
    let stated = [];
    for (let count = -1; count < stated.length; ) {
      count = stated.length;
      stated = words.filter((word) => overlapsAny(ranges, word));
      ranges = [...stated, ...[...visible, ...saved].filter((span) => overlapsAny(stated, span))];
    }
    const spans = visible.filter((span) => span.label !== null && overlapsAny(stated, span));
    const created = spans.filter(({ source }) => source !== "saved");
    const isBoundary = (word, index) =>
      this.hasSpans &&
      unknown.includes(word) &&
      !overlapsAny([...visible, ...stated, ...this.omitted], word) &&
      created.some(({ start, end }) => start === words[index + 1]?.start || end === words[index - 1]?.end);
    const outside = [...stated, ...words.filter(isBoundary)].flatMap((word) => subtractRanges(word, spans));
    const isKept = (old) => spans.some((span) => isSameRange(span, old) && span.label === old.label);
    const replaced = saved.filter((old) => overlapsAny(stated, old) && !isKept(old));
    const isComplete = this.hasSpans || !outside.length; // a plain tag cannot be left out
    return { spans, outside: outside.sort((a, b) => a.start - b.start), replaced, isComplete };
  }

  /** Select the span at a character, or else its word's part that is in no span. */
  select(offset) {
    const ranges = this.#getUnits();
    this.selection = ranges.find(({ end }) => offset < end) ?? ranges.at(-1);
  }

  /** Select the span or word before (-1) or after (1) the selection. */
  moveSelection(direction) {
    const [units, { start, end }] = [this.#getUnits(), this.selection];
    const next = direction < 0 ? units.findLast((unit) => unit.start < start) : units.find((unit) => unit.end > end);
    this.selection = next ?? this.selection;
  }

  /** Select a range, which changes no span. */
  drawSelection({ start, end }) {
    if (this.hasSpans) this.selection = { start, end, isDrawn: true };
  }

  /** Move the selection's "start" or "end" to an offset. A selected span moves with it. */
  moveEdge(side, offset) {
    const [span, range] = [this.selectedSpan, { ...this.selection, [side]: offset }];
    if (!this.hasSpans || !(range.start < range.end) || this.#isSettled(range)) return;
    this.drawSelection(range);
    if (!span) return;
    this.ownSpans = [...this.ownSpans.filter((other) => other !== span), createOwn(range, span.label)];
    this.isEdited = true;
  }

  /** Move an edge to the next (1) or previous (-1) boundary of a "word" or a "character". */
  stepEdge(side, direction, precision) {
    const offsets = this.getSegments(precision).map((segment) => segment[side]);
    const isBeyond = (offset) => direction * (offset - this.selection[side]) > 0;
    if (this.hasSpans) this.moveEdge(side, direction < 0 ? offsets.findLast(isBeyond) : offsets.find(isBeyond));
    else this.moveSelection(direction);
  }

  /** The passage's ranges by "word", by "part" of a word, or by "character". */
  getSegments(precision) {
    return this.card.words.flatMap((word) => {
      if (precision === "word") return word;
      const [text, segments] = [this.getText(word), []];
      const starts = new Set([...text.matchAll(PARTS)].flatMap(({ index, 0: part }) => [index, index + part.length]));
      for (const { index, segment } of GRAPHEMES.segment(text)) {
        const start = segments.at(-1)?.end ?? word.start;
        if (!index || precision === "character" || starts.has(index)) segments.push({ start, end: start });
        segments.at(-1).end += [...segment].length;
      }
      return segments;
    });
  }

  /** Label the selection; null is no label. Under plain tags, each word becomes a span. */
  setLabel(label) {
    const { target, words } = this.card;
    if (this.#isSettled(this.selection) || (label === null && !this.hasSpans)) return;
    // Rejecting the guess around the word in question says nothing about its other words.
    const isRejection = label === null && this.selectedSpan?.source === "guess" && !this.isSentence;
    if (isRejection && contains(this.selection, target)) this.selection = target;
    const ranges = this.hasSpans ? [this.selection] : words.filter((word) => overlaps(word, this.selection));
    this.#removeOwnSpans();
    this.ownSpans.push(...ranges.map((range) => createOwn(range, label)));
  }

  confirmGuess() {
    if (this.selectedSpan?.source === "guess") this.setLabel(this.selectedSpan.label);
  }

  /** Leave the selection out of the answer. A sentence answer omits nothing, so it gets no label. */
  omitSelection() {
    if (this.isSentence) return this.setLabel(null);
    this.#removeOwnSpans();
    this.omitted.push(this.selection);
    this.select(this.selection.start);
  }

  #removeOwnSpans() {
    const visible = this.visibleSpans;
    this.ownSpans = this.ownSpans.filter((span) => visible.includes(span) && !overlaps(span, this.selection));
    this.isEdited = true;
  }

  #isSettled(range) {
    return this.card.spans.some((span) => span.source === "rule" && overlaps(span, range));
  }

  #getUnits() {
    const spans = this.visibleSpans;
    const units = [...spans, ...this.card.words.flatMap((word) => subtractRanges(word, spans))];
    return units.map(({ start, end }) => ({ start, end })).sort((a, b) => a.start - b.start);
  }
}

/** The parts of `range` that none of the ordered, disjoint `ranges` covers. */
function subtractRanges(range, ranges) {
  const inner = ranges.filter((other) => overlaps(other, range));
  const starts = [range.start, ...inner.map(({ end }) => end)];
  const parts = starts.map((start, index) => ({ start, end: inner[index]?.start ?? range.end }));
  return parts.filter(({ start, end }) => start < end);
}
