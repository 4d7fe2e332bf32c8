// The labels to choose from, by click, by number or by typing part of a name.

import { $, createElement, setColor, updateChildren } from "./dom.js";
import { state } from "./session.js";

const SECOND_DIGIT_TIMEOUT_MS = 1200;
export const MAX_FEW_LABELS = 8;

export class LabelPicker {
  #digits = "";
  #timer;
  #likelihoods = new Map();

  /** `getLikelihoods` gives a number by label name, for the order while typing. */
  constructor(id, onPick, getLikelihoods = () => new Map()) {
    Object.assign(this, { list: $(id), filter: $(`${id}-filter`), onPick, current: undefined });
    this.filter.oninput = () => this.render();
    this.filter.onfocus = () => {
      this.#likelihoods = getLikelihoods();
      this.render();
    };
    this.filter.onblur = () => {
      this.filter.value = "";
      this.render();
    };
    this.filter.onkeydown = (event) => {
      if (!["Enter", "Escape"].includes(event.key) || event.isComposing) return;
      event.preventDefault();
      event.stopPropagation();
      const [first] = this.#getChoices();
      if (event.key === "Escape") this.#closeFilter();
      else if (first) this.#pick(first.name);
    };
    this.list.onmousedown = (event) => event.preventDefault(); // a blur would reorder the buttons
    const cancelDigit = (event) => /^(\d|Shift)$/.test(event.key) || /^Digit/.test(event.code) || this.#setDigits("");
    for (const type of ["keydown", "pointerdown", "close"]) addEventListener(type, cancelDigit, true);
  }

  /** A digit picks its label at once. While it is shown, another can follow it, as in 1 and 2. */
  typeDigit(digit) {
    const { labels, hasSpans } = state.status;
    const number = Number(this.#digits + digit) <= labels.length ? Number(this.#digits + digit) : Number(digit);
    this.#setDigits(number && 10 * number <= labels.length ? String(number) : "");
    if (number ? number <= labels.length : hasSpans) this.onPick(labels[number - 1]?.name ?? null);
  }

  openFilter() {
    this.filter.hidden = false;
    this.filter.focus();
  }

  render(current = this.current) {
    const { labels } = state.status;
    const [choices, isTyping] = [this.#getChoices(), document.activeElement === this.filter];
    const createChoice = ({ name, description, number }) => {
      const properties = { title: description, onclick: () => this.#pick(name) };
      return setColor(createElement("button", properties, createElement("kbd", {}, number), name ?? "No label"), labels, name);
    };
    this.current = current;
    this.filter.hidden = !isTyping && labels.length <= MAX_FEW_LABELS;
    this.filter.placeholder = this.#digits ? `${this.#digits}… another digit?` : "Type a label: L";
    this.filter.classList.toggle("pending", Boolean(this.#digits));
    this.list.classList.toggle("many", labels.length > MAX_FEW_LABELS);
    updateChildren(this.list, choices, () => choices.map(createChoice));
    choices.forEach(({ name }, index) => (this.list.children[index].ariaPressed = isTyping ? !index : name === current));
  }

  #getChoices() {
    const { labels, hasSpans } = state.status;
    const choices = labels.map(({ name, description }, index) => ({ name, description, number: index + 1 }));
    const none = hasSpans ? [{ name: null, description: "", number: 0 }] : [];
    if (document.activeElement !== this.filter) return labels.length > MAX_FEW_LABELS ? [...none, ...choices] : [...choices, ...none];
    const text = this.filter.value.trim().toLowerCase();
    const getScore = ({ name, number }) =>
      name.toLowerCase() === text ? Infinity : (this.#likelihoods.get(name) ?? -1 / (1 + labels[number - 1].exampleCount));
    const matches = ({ name }) => (name ?? "no label").toLowerCase().includes(text);
    return [...choices.sort((a, b) => getScore(b) - getScore(a)), ...none].filter(matches);
  }

  #pick(name) {
    this.#closeFilter();
    this.onPick(name);
  }

  #closeFilter() {
    this.filter.closest("[tabindex]").focus({ preventScroll: true });
  }

  #setDigits(digits) {
    if (digits === this.#digits) return;
    clearTimeout(this.#timer);
    this.#digits = digits;
    this.#timer = setTimeout(() => this.#setDigits(""), SECOND_DIGIT_TIMEOUT_MS);
    this.render();
  }
}
