// Builds and updates the page. Strings only ever become text nodes, so no message can add markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export function h(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

// Makes an element's children like the given ones, keeping the nodes that it can, so that a refresh
// loses no focus, selection or click.
export function update(element, ...wanted) {
  const nodes = [...h("div", {}, wanted).childNodes];
  nodes.forEach((node, index) => {
    const old = element.childNodes[index];
    if (!old) element.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) old.data === node.data || (old.data = node.data);
    else {
      for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
      for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
      old.onclick = node.onclick;
      update(old, [...node.childNodes]);
    }
  });
  while (element.childNodes.length > nodes.length) element.lastChild.remove();
}

export function toast(text, kind = "good") {
  const note = h("div", { class: `toast ${kind}` }, text);
  document.getElementById("toasts").append(note);
  setTimeout(() => note.remove(), kind === "good" ? 4000 : 10000);
}

// A button whose work may fail. It ignores clicks while that work is under way.
export function button(label, work, kind = "") {
  const onclick = async ({ currentTarget }) => {
    currentTarget.disabled = true;
    await work().catch((error) => toast(error.message, "bad"));
    currentTarget.disabled = false;
  };
  return h("button", { type: "button", class: kind, onclick }, label);
}

export function form(attributes, submit, ...children) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { ...attributes, onsubmit }, children);
}

export function field(label, control, hint) {
  return h("label", {}, h("span", {}, label), control, hint && h("small", {}, hint));
}

export function pill(text, kind) {
  return h("span", { class: `pill ${kind}` }, text);
}

export function card(title, tools, ...children) {
  return h("section", { class: "card" }, h("div", { class: "card-head" }, h("h2", {}, title), tools), children);
}

export function notice(text, kind = "") {
  return h("p", { class: `notice ${kind}` }, text);
}

// Each column is [heading, cell(row), class]. `below` may give a row a full-width second line.
export function table(columns, rows, below = () => null) {
  const lines = rows.map((row) => {
    const extra = below(row);
    return h("tbody", {},
      h("tr", {}, columns.map(([, cell, kind]) => h("td", { class: kind }, cell(row)))),
      extra && h("tr", { class: "below" }, h("td", { colspan: columns.length }, extra)));
  });
  const headings = columns.map(([heading, , kind]) => h("th", { class: kind }, heading));
  return h("div", { class: "scroll" }, h("table", {}, h("thead", {}, h("tr", {}, headings)), lines));
}

export function link(page, argument, ...children) {
  return h("a", { href: `#${page}/${encodeURIComponent(argument)}` }, children);
}
