// The model's name, whether it serves, and why not.

import { byId, make, redraw, set } from "./dom.js";
import { sentence } from "./format.js";

export function showStanding(status) {
  const condition = (type) => status.conditions.find((each) => each.type === type && each.status === "True");
  const [stalled, reconciling, degraded] = ["Stalled", "Reconciling", "Degraded"].map(condition);
  const notices = [];
  if (status.asleep && !stalled) notices.push(["none", "Asleep", "the next request wakes it"]);
  else if (!status.ready) notices.push([stalled ? "bad" : "busy", "Not ready", (stalled ?? reconciling ?? status).message]);
  else if (stalled) notices.push(["bad", "Stalled", stalled.message]);
  else if (reconciling) notices.push(["busy", "Reconciling", reconciling.message]);
  if (degraded) notices.push(["warn", "Degraded", degraded.message]);

  document.body.classList.remove("silent");
  document.body.classList.toggle("working", status.ready && status.requests.running > 0);
  byId("silence").hidden = true;
  redraw(byId("name"), String, status.name ?? "Shardwright");
  redraw(byId("source"), String, status.source ?? "");
  redraw(byId("notices"), (all) => all.map(notice), notices);
  if (status.asleep && !stalled) showState("none", "Asleep");
  else if (!status.ready) showState(stalled ? "bad" : "busy", "Not ready");
  else if (stalled || degraded) showState("warn", stalled ? "Serving, stalled" : "Serving, degraded");
  else showState("good", "Serving");
}

// `heard` is when the gateway last answered, if it has.
export function showSilence(heard) {
  const since = heard ? `What you see is from ${heard.toLocaleTimeString()}. ` : "";
  const advice = `${since}Check its pod or process, and your port-forward. This page keeps trying.`;
  document.body.classList.add("silent");
  document.body.classList.remove("working");
  redraw(byId("silence"), (text) => [make("strong", "The gateway does not answer. "), text], advice);
  byId("silence").hidden = false;
  showState("bad", "No answer");
}

function notice([tone, title, message]) {
  return set(make("p.notice", make("strong", `${title}: `), sentence(message)), { "data-tone": tone });
}

function showState(tone, words) {
  redraw(set(byId("state"), { "data-tone": tone }), String, words);
  document.title = `${byId("name").textContent}: ${words}`;
}
