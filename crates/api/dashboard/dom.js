// The only ways in which the page is built. A string always becomes a text node.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else if (value !== false) node.setAttribute(name, value);
  }
  for (const child of children.flat()) node.append(child ?? "");
  return node;
}

export const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const card = (title, ...children) => html("section", {}, html("h2", {}, title), ...children);

export const address = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

export const link = (text, ...parts) => html("a", { class: "id", href: address(...parts) }, text);

export const problem = (error) => html("p", { class: "error", role: "alert" }, error.message);

export const state = (name) => html("span", { class: name }, name);

export const labels = (pairs) =>
  Object.entries(pairs).map(([key, value]) => html("span", { class: "label" }, `${key}=${value}`));

export function table(headings, rows) {
  if (rows.length === 0) return html("p", { class: "faint" }, "There are none.");
  const row = (tag, cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html(tag, {}, cell)),
    );
  const body = html(
    "tbody",
    {},
    rows.map((cells) => row("td", cells)),
  );
  return html("table", {}, html("thead", {}, row("th", headings)), body);
}

export const when = (time) => (time ? new Date(time).toLocaleString() : "never");

export const size = (bytes) =>
  bytes < 2 ** 30 ? `${Math.round(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`;

/** Shows what `draw` gives, anew every few seconds, until the view is left. */
export function live(signal, draw) {
  const place = html("div");
  let turn = 0;
  let timer;
  place.refresh = async () => {
    clearTimeout(timer);
    const own = ++turn;
    const drawn = document.hidden && own > 1 ? null : await draw().catch(problem);
    if (signal.aborted || own !== turn) return;
    if (drawn && !drawn.isEqualNode(place.firstChild)) place.replaceChildren(drawn);
    timer = setTimeout(place.refresh, 3000);
  };
  void place.refresh();
  return place;
}

/** A table of one page of a list, with buttons to the others. */
export function paged(signal, load, headings, cells) {
  let tokens = [""];
  let next = null;
  const turn = (pages) => {
    tokens = pages;
    return place.refresh();
  };
  const place = live(signal, async () => {
    const page = await load(tokens.at(-1));
    next = page.next;
    const newer = { click: () => turn(tokens.slice(0, -1)), disabled: tokens.length === 1 };
    const older = { click: () => turn([...tokens, next]), disabled: !next };
    const buttons = [html("button", newer, "Previous"), html("button", older, "Next")];
    const bar = html("div", { class: "bar" }, buttons, `Page ${tokens.length}`);
    return html("section", {}, bar, table(headings, page.items.map(cells)));
  });
  place.restart = () => turn([""]);
  return place;
}
