// The chat box. The conversation lives in this tab only.

import { byId, make, set } from "./dom.js";
import { counted, duration, number, sentence } from "./format.js";
import { complete } from "./stream.js";

const [form, question, turns] = ["ask", "question", "turns"].map(byId);
const NEAR_END_PIXELS = 40;
let messages = [];
let asking = null; // what stops the answer under way
let scrolling = false;

export function startChat() {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (!asking && question.value.trim()) ask(question.value);
  });
  question.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    form.requestSubmit();
  });
  byId("stop").addEventListener("click", () => {
    asking?.abort();
    question.focus();
  });
  byId("clear").addEventListener("click", () => {
    messages = [];
    turns.replaceChildren();
    setAsking(null);
    question.focus();
  });
}

function setAsking(controller) {
  asking = controller;
  byId("send").hidden = Boolean(asking);
  byId("stop").hidden = !asking;
  byId("clear").hidden = Boolean(asking) || !turns.children.length;
  set(turns, { "aria-busy": Boolean(asking) }); // a screen reader then reads the answer once, whole
}

async function ask(content) {
  const [asked, answer, controller] = [{ role: "user", content }, new Answer(), new AbortController()];
  turns.append(make("p.turn.user", content), answer.element);
  turns.scrollTop = turns.scrollHeight;
  question.value = "";
  setAsking(controller);
  try {
    for await (const chunk of complete([...messages, asked], controller.signal)) {
      follow();
      answer.add(chunk);
    }
    answer.end();
  } catch (error) {
    if (controller.signal.aborted) {
      answer.note("Stopped");
    } else {
      answer.fail(error.message);
      question.value ||= content;
      return;
    }
  } finally {
    setAsking(null);
  }
  // Templates want the roles to alternate, so a question counts only with its answer.
  if (answer.text) messages.push(asked, { role: "assistant", content: answer.text });
}

// Call it before adding: it keeps the end in view, unless the reader has scrolled away from it.
function follow() {
  if (scrolling) return;
  const atEnd = turns.scrollHeight - turns.scrollTop - turns.clientHeight < NEAR_END_PIXELS;
  scrolling = true;
  requestAnimationFrame(() => {
    if (atEnd) turns.scrollTop = turns.scrollHeight;
    scrolling = false;
  });
}

class Answer {
  #thought = new Text();
  #said = new Text();
  #reasoning = make("details.reasoning", make("summary", "Reasoning"), make("p", this.#thought));
  #asked = performance.now();
  #began;
  #tokens;
  #finish;
  element = make("div.turn.assistant.open", make("p.content", this.#said));

  get text() {
    return this.#said.data;
  }

  add({ choices, usage }) {
    const { delta, finish_reason } = choices?.[0] ?? {};
    this.#began ??= performance.now();
    this.#tokens = usage?.completion_tokens ?? this.#tokens;
    this.#finish = finish_reason ?? this.#finish;
    if (delta?.reasoning_content) {
      if (!this.#thought.length) this.element.prepend(set(this.#reasoning, { open: "" }));
      this.#thought.appendData(delta.reasoning_content);
    }
    if (delta?.content) this.#said.appendData(this.#said.length ? delta.content : delta.content.trimStart());
  }

  end() {
    const seconds = (performance.now() - this.#began) / 1000;
    const facts = [
      this.#finish === "length" && "Cut off at the length limit",
      this.#tokens && counted(this.#tokens, "token"),
      this.#tokens > 1 && seconds > 0 && `${number((this.#tokens - 1) / seconds)} tokens/s`,
      this.#began && `first after ${duration((this.#began - this.#asked) / 1000).join(" ")}`,
    ];
    this.note(facts.filter(Boolean).join(" · "));
  }

  note(words) {
    this.#close(make("p.note", words));
  }

  fail(message) {
    const notice = make("p.notice", make("strong", "Error: "), sentence(message));
    this.#close(set(notice, { role: "alert", "data-tone": "bad" }));
  }

  #close(last) {
    follow();
    this.element.classList.remove("open");
    this.element.append(last);
  }
}
