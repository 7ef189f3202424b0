// The data that page.py embeds. Each photo gets its `set` ("fitted" or "test"), an `id`, and `current`: the name of its
// class, or null if an earlier round has removed it.

export const data = JSON.parse(document.getElementById("data").textContent);
export const { classes, fitted, tested } = data;

for (const photo of fitted) Object.assign(photo, { set: "fitted", current: classes[photo.label] });
for (const photo of tested) Object.assign(photo, { set: "test", current: classes[photo.label] });
const testedByName = new Map(tested.map((photo) => [photo.key + photo.name, photo]));

/** The test photos that earlier rounds have changed. `was` is the class that the data gives them. */
export const correctedEarlier = data.rounds.applied.map((change) => {
  const photo = testedByName.get(change.key + change.name) ?? change;
  return Object.assign(photo, { set: "test", current: change.now, was: change.was });
});

/** Every photo that can be marked, by its id. */
export const photosById = withIds(new Set([...fitted, ...tested, ...correctedEarlier]));

/** An id holds only the end of the path, so it stays the same if the folder moves. Copies may need the whole path. */
function withIds(photos) {
  const shortId = (photo) => JSON.stringify([photo.set, photo.key, ...photo.name.split(/[/\\]/).slice(-2)]);
  const uses = new Map();
  for (const photo of photos) uses.set(shortId(photo), (uses.get(shortId(photo)) ?? 0) + 1);
  for (const photo of photos) photo.id = shortId(photo) + (uses.get(shortId(photo)) > 1 ? photo.name : "");
  return new Map([...photos].map((photo) => [photo.id, photo]));
}

/** The kind of a test photo's answer. The figures leave out "lacking" photos, whose class the classifier lacks. */
export function outcomeOf({ label, answer }) {
  if (label >= data.known) return "lacking";
  if (answer === data.unsure) return "unsure";
  return answer === label ? "right" : "wrong";
}

export function surestFirst(photos) {
  return [...photos].sort((a, b) => b.confidence - a.confidence);
}
