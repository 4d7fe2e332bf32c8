// The dialogs that change the project: its labels, and Finish.

import { $, formatCount } from "./dom.js";
import { send, state } from "./session.js";

const fields = $("label-form").elements;

function openDialog(dialog) {
  dialog.querySelector(".error").textContent = "";
  dialog.showModal();
}

/** Sends the action of the button that was pressed, with the form's fields. */
async function submitForm(event) {
  event.preventDefault();
  const [form, dialog] = [event.target, event.target.closest("dialog")];
  const body = { ...Object.fromEntries(new FormData(form)), finetune: Boolean(form.elements.finetune?.checked) };
  const onError = (text) => (dialog.querySelector(".error").textContent = text);
  if (await send(event.submitter.value, body, { onError })) dialog.close();
}

/** Another label's name is a merge, however it got into the field. */
function describeChange() {
  const [old, name] = [fields.old.value, fields.name.value.trim().replace(/\s+/g, " ")];
  const isMerge = old && name !== old && state.status.labels.some((label) => label.name === name);
  const note = old ? "Answers follow a new name." : "Earlier answers stay as they are. Revise any that need this label.";
  $("save-label").textContent = isMerge ? `Merge into ${name}` : old ? "Save" : "Add";
  $("label-note").textContent = isMerge ? `Every answer for ${old} becomes one for ${name}. Undo does not cover this.` : note;
}

export function openLabelDialog({ name = "", description = "", exampleCount = 0 }) {
  const others = state.status.labels.map((label) => label.name).filter((other) => other !== name);
  [fields.old.value, fields.name.value, fields.description.value] = [name, name, description];
  $("label-title").textContent = name ? `Edit ${name}` : "New label";
  $("save-label").value = name ? "edit-label" : "add-label";
  $("drop-label").hidden = $("merge").parentNode.hidden = !name || !others.length;
  $("merge").replaceChildren(new Option("none", name), ...others.map((other) => new Option(other)));
  $("drop-label").onclick = () => {
    $("label-dialog").close();
    $("drop-form").elements.name.value = name;
    $("drop-title").textContent = `Drop ${name} and its ${formatCount(exampleCount, "example")}?`;
    openDialog($("drop-dialog"));
  };
  describeChange();
  openDialog($("label-dialog"));
}

export function openFinishDialog() {
  $("finish-form").elements.finetune.checked = state.status.shouldFinetune;
  openDialog($("finish-dialog"));
}

for (const form of document.forms) form.onsubmit = submitForm;
fields.name.oninput = describeChange;
$("merge").onchange = () => {
  fields.name.value = $("merge").value;
  describeChange();
};
