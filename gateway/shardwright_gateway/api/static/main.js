// Polls /status, and hands it to each part of the page.

import { showChanges } from "./changes.js";
import { startChat } from "./chat.js";
import { showFigures } from "./figures.js";
import { askForKey, keyHeaders } from "./key.js";
import { showPipeline } from "./picture.js";
import { showSilence, showStanding } from "./standing.js";

const POLL_MS = 1000;
const PATIENCE_MS = 3000;

async function fetchStatus() {
  for (;;) {
    const request = { cache: "no-store", headers: keyHeaders(), signal: AbortSignal.timeout(PATIENCE_MS) };
    const response = await fetch("status", request);
    const body = await response.json();
    if (response.ok) return body;
    if (body.error?.code === "invalid_api_key") await askForKey();
    else if (body.error?.code === "no_api_keys") await askForKey(body.error.message);
    else throw new Error(`HTTP ${response.status}`);
  }
}

async function watch() {
  let heard = null;
  for (;;) {
    const status = await fetchStatus().catch(() => null);
    if (status) heard = new Date();
    try {
      if (status) for (const show of [showStanding, showPipeline, showFigures, showChanges]) show(status);
      else showSilence(heard);
    } catch (error) {
      // Something in between may answer with other JSON. What is drawn is stale then, and must not look live.
      showSilence(null);
      reportError(error);
    }
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
  }
}

startChat();
watch();
