// Makes a group of elements one stop for the Tab key. The arrow keys move inside the group.

const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** The group is the elements inside `place` that match `selector`. `arrive` is called with each that a key reaches. */
export function useArrowKeys(place, selector, arrive = () => {}) {
  place.addEventListener("focusin", ({ target }) => {
    if (target.matches(selector)) setTabStop(place, selector, target);
  });
  place.addEventListener("keydown", (event) => {
    const direction = DIRECTIONS[event.key];
    if (!direction || event.altKey || !event.target.matches(selector)) return;
    event.preventDefault();
    event.stopPropagation();
    const next = nearestTowards(direction, event.target, place.querySelectorAll(selector));
    if (!next) return;
    next.focus();
    arrive(next);
  });
}

export function setTabStop(place, selector, stop = place.querySelector(selector)) {
  for (const element of place.querySelectorAll(selector)) element.tabIndex = element === stop ? 0 : -1;
}

/** Left and right stay in the row. Up and down go to the next row, and there to the nearest column. */
function nearestTowards([right, down], from, elements) {
  const start = from.getBoundingClientRect();
  const candidates = [...elements]
    .map((element) => {
      const box = element.getBoundingClientRect();
      return { element, x: Math.round(box.x - start.x), y: Math.round(box.y - start.y) };
    })
    .filter(({ x, y }) => (down ? y * down > 0 : y === 0 && x * right > 0));
  candidates.sort((a, b) => Math.abs(a.y) - Math.abs(b.y) || Math.abs(a.x) - Math.abs(b.x));
  return candidates[0]?.element;
}
