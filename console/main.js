// Polls the host's status, and shows the page that the URL's fragment names.
import { call, token } from "./api.js";
import { deadLetters } from "./dead_letters.js";
import { button, card, field, form, h, notice, pill, update } from "./dom.js";
import { compact, duration, plural, size } from "./format.js";
import * as history from "./history.js";
import { messages } from "./messages.js";
import { overview } from "./overview.js";
import { send } from "./send.js";

const POLL_MS = 1000;
const DAMAGED_QUEUE = "/queue/DLQ.moonbean_damaged";
// A page takes { status, argument, refresh } and returns { element, show }. `show` gets each status.
const PAGES = new Map([["overview", overview], ["messages", messages], ["dead-letters", deadLetters], ["send", send]]);

const main = document.querySelector("main");
const part = (id) => document.getElementById(id);
let page, status;
let signingIn = false;

function open() {
  if (!status) return;
  const [wanted, argument = ""] = location.hash.slice(1).split("/");
  const name = PAGES.has(wanted) ? wanted : "overview";
  for (const tab of document.querySelectorAll("nav a")) tab.ariaCurrent = tab.hash === `#${name}` ? "page" : null;
  page = PAGES.get(name)({ status, argument: decodeURIComponent(argument), refresh });
  main.replaceChildren(page.element);
  page.show?.(status);
}

function signIn(problem) {
  signingIn = true;
  page = status = undefined;
  token.set(null);
  const input = h("input", { name: "token", type: "password", required: true, autocomplete: "current-password" });
  const submit = () => {
    token.set(input.value.trim());
    signingIn = false;
    refresh();
  };
  for (const id of ["host", "alerts"]) update(part(id));
  part("dead-count").hidden = true;
  main.replaceChildren(h("div", { class: "page gate" }, card("Sign in", null, form({ class: "stack" }, submit,
    field("An admin’s token", input, "It is kept until this tab closes."),
    problem && notice(problem, "bad"),
    h("button", { class: "primary" }, "Sign in")))));
  input.focus();
}

function showHost() {
  const dead = history.deadLetters(status);
  const damaged = status.destinations.find(({ name }) => name === DAMAGED_QUEUE)?.depth;
  part("dead-count").hidden = dead === 0;
  update(part("dead-count"), compact(dead));
  update(part("host"),
    h("span", { class: "facts" }, `v${status.version}  ·  up ${duration(status.uptimeMs)}  ·  ${size(status.databaseBytes)}`),
    status.ready ? pill("ready", "good") : pill("not ready", "warn"),
    token.get() && button("Sign out", async () => signIn()));
  update(part("alerts"),
    status.refusing && notice(`Producers are being refused: ${status.refusing}`, "bad"),
    status.walHeld && notice(status.walHeld, "bad"),
    damaged > 0 && notice(`Found damaged on disk, and set aside among the dead letters: ${plural(damaged, "message")}.`, "bad"),
    status.errors.map((error) => notice(`The last reload failed: ${error}`, "bad")));
}

async function refresh() {
  if (signingIn) return;
  const presented = token.get();
  const answer = await call("status").catch((error) => error);
  if (signingIn || presented !== token.get()) return;
  if (answer.status === 401 || answer.status === 403) return signIn(presented && answer.message);
  if (answer instanceof Error) {
    update(part("host"), pill("unreachable", "bad"));
    return update(part("alerts"), notice(`The host does not answer (${answer.message}). Trying again…`, "bad"));
  }
  status = answer;
  history.record(status);
  showHost();
  if (page) page.show?.(status);
  else open();
}

async function poll() {
  try {
    if (!document.hidden) await refresh();
  } finally {
    setTimeout(poll, POLL_MS);
  }
}

addEventListener("hashchange", open);
poll();
