// A photo as a small tile, and as a card with the evidence for its answer.

import { actions } from "actions";
import { setTabStop, useArrowKeys } from "arrows";
import { classes, data, fitted, photosById } from "data";
import { make } from "elements";
import { markOf, onMarksChange } from "marks";
import { openReview } from "place";
import { chance } from "text";

/** A click on the tile opens the review of the photos in `queue`, at this one. */
export function tile(photo, queue, caption = photo.name.split(/[/\\]/).pop()) {
  const click = () => openReview(queue, queue.indexOf(photo));
  const attributes = { class: "tile", title: photo.name, "data-photo": photo.id, click };
  const node = make("button", attributes, picture(photo.image, photo.name), make("span", { class: "name" }, caption));
  showBadge(node);
  return node;
}

/** The photo, its heat map, and the nearest fitted photos of its likeliest class and of its label. */
export function card(photo, queue) {
  const own = [queue ? tile(photo, queue) : make("div", { class: "tile" }, picture(photo.image, photo.name))];
  if (photo.heat) {
    own.push(make("div", { class: "tile heat" }, picture(photo.heat, "Heat map"), make("span", {}, "Heat map")));
  }
  const evidence = make(
    "div",
    { class: "evidence" },
    group("own", photo.set === "test" ? "Test photo" : "Fitted photo", own),
    photo.likeliest === photo.label ? null : nearest(photo.likeliest, photo.nearAnswer),
    nearest(photo.label, photo.nearLabel),
  );
  if (queue) {
    setTabStop(evidence, "button");
    useArrowKeys(evidence, "button");
  }
  const name = make("p", {}, photo.name);
  return make("div", { class: "card", tabindex: -1 }, heading(photo), name, evidence, actions(photo));
}

function heading(photo) {
  const name = (label, kind) => make("b", { class: kind }, classes[label]);
  if (photo.current === null) return make("h3", {}, "Removed in an earlier round");
  const title = make("h3", {}, "Labelled ", make("b", { class: "right" }, photo.current));
  if (photo.likeliest === undefined) return title;
  if (photo.answer === data.none) {
    title.append(", answered ", name(data.none, "wrong"), `; the likeliest is ${classes[photo.likeliest]}`);
    return title;
  }
  if (photo.answer === data.unsure) title.append(", answered ", name(data.unsure, "unsure"), "; the likeliest is ");
  else title.append(photo.set === "test" ? ", answered " : ", looks like ");
  const kind = photo.likeliest === photo.label ? "right" : "wrong";
  title.append(name(photo.likeliest, kind), ` (${chance(photo.confidence)})`);
  return title;
}

function nearest(label, rows) {
  if (!rows?.length) return null;
  const photos = rows.map((row) => fitted[row]);
  const tiles = photos.map((photo) => tile(photo, photos));
  return group("nearest", `Nearest fitted photos of ${classes[label]}`, tiles);
}

function group(kind, title, tiles) {
  const heading = make("h4", { class: "name", title }, title);
  return make("div", { class: kind }, heading, make("div", { class: "tiles" }, ...tiles));
}

function picture(content, alt) {
  if (content) return make("img", { src: `data:image/webp;base64,${content}`, alt });
  return make("span", { class: "absent" }, content === null ? "Not found" : "No picture on this page");
}

function showBadge(node) {
  const badge = badgeOf(photosById.get(node.dataset.photo));
  if (badge) node.dataset.mark = badge;
  else delete node.dataset.mark;
}

function badgeOf(photo) {
  const mark = markOf(photo);
  if (mark === undefined) return photo.set === "fitted" && photo.likeliest !== undefined ? "doubtful label" : "";
  if (mark === photo.current) return "kept";
  return mark === null ? "remove" : "relabel";
}

onMarksChange(() => document.querySelectorAll("button.tile").forEach(showBadge));
