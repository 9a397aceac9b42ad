// The API key. It is kept only in this page's memory.

import { byId } from "./dom.js";
import { sentence } from "./format.js";

let key = "";

export function keyHeaders() {
  // A header holds bytes, and the gateway reads its keys as UTF-8.
  return key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
}

// Shows the form in place of the model, until a key has been entered.
export function askForKey(problem) {
  const [form, field] = ["unlock", "key"].map(byId);
  const usual = key ? "That key is not valid." : "The page keeps it only until you leave or reload.";
  byId("unlock-note").textContent = problem ? `Error: ${sentence(problem)}` : usual;
  form.hidden = false;
  field.focus();
  return new Promise((resolve) => {
    const take = (event) => {
      event.preventDefault();
      [key, field.value, form.hidden] = [field.value.trim(), "", true];
      resolve();
    };
    form.addEventListener("submit", take, { once: true });
  });
}
