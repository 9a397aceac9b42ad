// Polls /status, and hands it to each part of the page.

import { showChanges } from "./changes.js";
import { startChat } from "./chat.js";
import { showFigures } from "./figures.js";
import { showPipeline } from "./picture.js";
import { showSilence, showStanding } from "./standing.js";

const POLL_MS = 1000;
const PATIENCE_MS = 3000;

async function fetchStatus() {
  const response = await fetch("status", { cache: "no-store", signal: AbortSignal.timeout(PATIENCE_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  return response.json();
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
