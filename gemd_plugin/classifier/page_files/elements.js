// Makes elements. Names enter the page only as text nodes and attribute values, never as markup.

import { count } from "text";

export function byId(id) {
  return document.getElementById(id);
}

/** Attributes that are functions become listeners. Strings among the children become text, and null is left out. */
export function make(tag, attributes = {}, ...children) {
  const isDrawn = ["path", "text"].includes(tag);
  const node = isDrawn ? document.createElementNS(byId("curve").namespaceURI, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.filter((child) => child !== null));
  return node;
}

/** Fill `place` with the `first` items, and a button that adds `step` more. */
export function showList(place, items, draw, step, first = step) {
  place.replaceChildren();
  appendItems(0, first);

  function appendItems(start, number) {
    place.append(...items.slice(start, start + number).map((item) => draw(item)));
    const next = start + number;
    if (next >= items.length) return;
    const click = (event) => {
      event.target.remove();
      appendItems(next, step);
      const added = place.children[next];
      (added.querySelector("button") ?? added).focus({ preventScroll: true });
    };
    place.append(make("button", { class: "more", click }, `Show more (${count(items.length - next)} left)`));
  }
}

/** The first `names` columns hold names. `choose` gets a clicked row's number, and `sort` a clicked column's. */
export function showTable(place, header, rows, { names = 0, choose, sort } = {}) {
  const cell = (tag, content, column) => {
    const title = typeof content === "string" ? content : "";
    return make(tag, column < names ? { class: "name", title } : {}, content);
  };
  const heading = (text, column) => {
    return cell("th", sort ? make("button", { click: () => sort(column) }, text) : text, column);
  };
  const line = (row, number) => {
    const click = () => choose(number);
    const keydown = (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault(); // the key must not also press whatever gets the focus next
      click();
    };
    const attributes = choose ? { class: "choice", tabindex: number ? -1 : 0, click, keydown } : {};
    return make("tr", attributes, ...row.map((content, column) => cell("td", content, column)));
  };
  place.replaceChildren(make("tr", {}, ...header.map(heading)), ...rows.map(line));
}
