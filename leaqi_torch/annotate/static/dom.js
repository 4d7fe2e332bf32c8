// Helpers for the DOM. Text only ever becomes text nodes, never markup.

const HUES = [222, 152, 28, 300, 190, 352, 80, 262, 48, 326];
const READING_TIME_MS = 250;

export const $ = (id) => document.getElementById(id);
export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** Give a node the colour of the label with this name, or a neutral one. */
export function setColor(node, labels, name) {
  const index = labels.findIndex((label) => label.name === name);
  node.classList.add(index < 0 ? "neutral" : "colored");
  if (index >= 0) node.style.setProperty("--hue", HUES[index % HUES.length]);
  return node;
}

/** Replace a node's children only if `data` has changed, so that no button vanishes under a click. */
export function updateChildren(node, data, createChildren) {
  const key = JSON.stringify(data);
  if (node.dataKey !== key) node.replaceChildren(...createChildren());
  node.dataKey = key;
}

/** One line above everything, open dialogs too. It moves nothing on the page. */
export function showMessage(text, isError = false) {
  Object.assign($("message"), { textContent: text, className: isError ? "failure" : "" });
  $("message").togglePopover(false);
  $("message").togglePopover(Boolean(text));
}

/** Flag `node` for the time in which nobody can have read its new content. */
export function markUnread(node, isUnread = true) {
  node.toggleAttribute("data-unread", isUnread);
  clearTimeout(node.unreadTimer);
  if (isUnread) node.unreadTimer = setTimeout(markUnread, READING_TIME_MS, node, false);
}

export const isUnread = (node) => node.hasAttribute("data-unread");
