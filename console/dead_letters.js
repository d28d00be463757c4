// Dead letters, grouped by reason, with retry and drop.
import { call } from "./api.js";
import { button, card, h, notice, toast } from "./dom.js";
import { ago, count, plural } from "./format.js";
import { messageList } from "./message_list.js";

const quoted = (text) => `'${String(text).replaceAll("'", "''")}'`;

const place = ({ queue, connection }) => ({ queue, connection, local: !connection });

// What was counted in the group, and nothing that has died since.
function selection(group) {
  const { listener, reason, lastTime, count: limit, letterIds } = group;
  // No selector can spell what was not text, so such a group goes a few letters at a time.
  if (/[\0\uFFFD]/.test(reason + listener)) return { ...place(group), ids: letterIds };
  const tests = [`deadLetterReason = ${quoted(reason)}`, `deadLetterListener = ${quoted(listener)}`];
  return { ...place(group), selector: [...tests, `deadLetterTime <= ${lastTime}`].join(" AND "), limit };
}

export function deadLetters({ refresh }) {
  const element = h("div", { class: "page" }, notice("Loading…"));

  async function change(route, verb, args) {
    const result = await call(route, args);
    toast(`${verb} ${plural(result.count, "dead letter")}.`, result.count ? "good" : "bad");
    if (result.skipped) {
      toast(`${count(result.skipped)} cannot be retried: damaged, malformed, or from a subscription that is gone.`, "bad");
    }
    await Promise.all([load(), refresh()]);
  }
  const retry = (label, args, kind) => button(label, () => change("dlq/retry", "Retried", args), kind);
  const drop = (label, args, number) => button(label, async () => {
    if (confirm(`Delete ${plural(number, "dead letter")} for good?`)) await change("dlq/drop", "Dropped", args);
  }, "danger");

  // A message's id would take the letters that its other subscriptions left, too.
  function single(letter) {
    const args = { ...place(letter), ids: [letter.letterId ?? letter.id], limit: 1 };
    return [retry("Retry this one", args), drop("Drop this one", args, 1)];
  }

  function group(each) {
    const args = selection(each), letters = h("div");
    const toggle = button("Show", async () => {
      const open = letters.hasChildNodes();
      letters.replaceChildren(...(open ? [] : [messageList("dlq/show", args, single)]));
      toggle.textContent = open ? "Show" : "Hide";
    });
    const origin = [each.listener, each.queue, each.connection, `last ${ago(each.lastTime, Date.now())}`]
      .filter(Boolean).join("  ·  ");
    return h("div", { class: "group" },
      h("div", { class: "group-head" },
        h("b", { class: "bad" }, count(each.count)),
        h("div", {}, h("code", {}, each.reason), h("small", {}, origin)),
        h("div", { class: "tools" }, toggle, retry("Retry", args), drop("Drop", args, args.ids?.length ?? each.count))),
      letters);
  }

  async function load() {
    const list = await call("dlq/list");
    const tools = h("div", { class: "tools" },
      button("Refresh", load), list.count > 0 && retry("Retry all", { all: true }, "primary"));
    element.replaceChildren(card(plural(list.count, "dead letter"), tools,
      list.count === 0 && notice("Nothing is waiting for your attention."),
      list.groups.map(group),
      list.others > 0 && notice(`${count(list.others)} more have rarer reasons.`)));
  }
  load().catch((error) => element.replaceChildren(notice(error.message, "bad")));
  return { element };
}
