// The router's page: the models that the key may use, and how to call the chosen one.

import { notice } from "./conditions.js";
import { howToConnect } from "./connect.js";
import { badge, byId, make, redraw, set } from "./dom.js";
import { counted, number, sentence } from "./format.js";
import { hasKey, keyHeaders, readKey } from "./key.js";
import { pause, poller, requestStatus } from "./poll.js";

const POLL_MS = 2000;
const PATIENCE_MS = 10_000; // the router may have to ask every model about a new key
const root = new URL(".", location.href).href;
// The tone and the words of each state, as a model's own page has them.
const STATES = {
  ready: ["good", "Serving"],
  degraded: ["warn", "Serving, degraded"],
  asleep: ["none", "Asleep"],
  stopped: ["none", "Scaled to zero"],
  loading: ["busy", "Loading"],
  waiting: ["busy", "Waiting for its turn"],
  stalled: ["bad", "Not ready"],
  unreachable: ["bad", "No answer"],
};
const embeds = new Map(); // by full name
let isAskingKind = false;
let latest = null;
let chosen = null;
let connected = null; // the model that the instructions are for
let keyChanges = 0;

async function fetchModels() {
  for (;;) {
    const before = keyChanges;
    const { ok, body } = await requestStatus(PATIENCE_MS);
    if (before !== keyChanges) continue; // that was the last key's list
    if (ok) return body;
    throw new Error(body.error.code, { cause: `The cause: ${sentence(body.error.message)}` });
  }
}

function show(status) {
  latest = status;
  const { models, keyAccepted } = status;
  byId("refusal").hidden = keyAccepted || !hasKey();
  const current = models.find(({ fullName }) => fullName === chosen) ?? models[0];
  const count = counted(models.length, "model");
  redraw(byId("count"), String, keyAccepted && hasKey() ? `${count} for your key` : `${count} without a key`);
  redraw(byId("models"), list, models, current?.fullName);
  byId("connect").hidden = !current;
  if (!current) return;
  showConnect(current);
  if (current.gateways && !isAskingKind) askKind(current);
}

// The bare name may come to mean two models, so the full one is offered.
function showConnect({ fullName, hasKeys }) {
  connected = fullName;
  redraw(byId("how"), howToConnect, root, fullName, hasKeys, embeds.get(fullName) ?? false);
}

// Only a model's gateway knows whether it makes embeddings. A slow one must not hold up the list.
async function askKind(model) {
  isAskingKind = true;
  const request = { cache: "no-store", headers: keyHeaders(), signal: AbortSignal.timeout(POLL_MS) };
  const status = await fetch(`${pageOf(model.fullName)}status`, request)
    .then((response) => response.ok && response.json())
    .catch(() => null); // the next poll asks again
  isAskingKind = false;
  if (!status) return;
  embeds.set(model.fullName, Boolean(status.pooling));
  if (connected === model.fullName) showConnect(model);
}

const pageOf = (fullName) => `models/${fullName.split("/").map(encodeURIComponent).join("/")}/`;

function list(models, current) {
  if (models.length) return models.map((model) => entry(model, model.fullName === current));
  return make("li.panel.empty", "A model that has keys is listed once you enter one of them.");
}

function entry({ fullName: id, source, state, message, maxSeqLen }, isChosen) {
  const [tone, words] = STATES[state] ?? ["none", state];
  const page = set(make("a", id), { href: pageOf(id) });
  const choose = make("button.small", "Connect");
  choose.addEventListener("click", () => {
    chosen = id;
    show(latest);
    byId("connect").scrollIntoView({ block: "nearest" });
    byId("how").querySelector("[aria-pressed=true]").focus();
  });
  set(choose, { type: "button", "aria-pressed": isChosen, "aria-label": `Connect to ${id}` });
  const head = make("header", make("h2", page), badge(tone, words), choose);
  const context = maxSeqLen > 0 && make("span", `context of ${number(maxSeqLen)} tokens`);
  const about = (source || context) && make("p.about", source && make("code", source), context);
  return make("li.panel.model", head, about, state !== "ready" && message !== "" && notice([tone, words, message]));
}

const poll = poller("router", fetchModels, show);

byId("identify").addEventListener("submit", (event) => {
  event.preventDefault();
  readKey();
  keyChanges += 1;
  redraw(byId("models"), () => make("li.panel.empty", "Looking for models."));
  byId("connect").hidden = byId("refusal").hidden = true;
  poll();
});

for (;;) {
  await poll();
  await pause(POLL_MS);
}
