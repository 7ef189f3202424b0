// Where the user is: on which tab, and in which reviews. The browser's history follows this, so that its Back button
// leaves a review before it leaves the tab.

const TABS = [...document.querySelectorAll("nav a")].map((link) => link.hash);
const listeners = [];
let isGoingBack = false; // history.go() answers later, with the event popstate

/** A review is { queue, index }. The last one is shown, and a click on a nearest photo adds one. */
export const place = { tab: tabInAddress(), reviews: [] };

export function onPlaceChange(listener) {
  listeners.push(listener);
}

export function openTab(hash) {
  place.tab = hash;
  update();
}

export function openReview(queue, index) {
  place.reviews.push({ queue, index });
  update();
}

/** Keep only the first reviews. */
export function closeReviews(keep = 0) {
  place.reviews.splice(keep);
  update();
}

export function update() {
  for (const listener of listeners) listener();
  if (isGoingBack) return;
  const depth = depthInHistory();
  if (depth > place.reviews.length) {
    isGoingBack = true;
    history.go(place.reviews.length - depth);
    return;
  }
  if (place.tab !== tabInAddress()) history.pushState(null, "", place.tab);
  for (let next = depth + 1; next <= place.reviews.length; next++) history.pushState({ depth: next }, "");
}

function tabInAddress() {
  return TABS.includes(location.hash) ? location.hash : TABS[0];
}

function depthInHistory() {
  return history.state?.depth ?? 0;
}

addEventListener("popstate", () => {
  if (!isGoingBack) {
    place.tab = tabInAddress();
    place.reviews.splice(depthInHistory());
  }
  isGoingBack = false;
  update();
});
