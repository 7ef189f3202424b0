// The data that page.py embeds. Each photo gets its `set` ("fitted" or "test"), an `id`, and `current`: the name of its
// class, or null if an earlier round has removed it.

export const data = JSON.parse(document.getElementById("data").textContent);
export const { classes, fitted, tested } = data;

/** Every photo that can be marked, by its id. A photo has the same id on every page. */
export const photosById = new Map();

function idOf(set, photo) {
  return JSON.stringify([set, photo.key, photo.name]);
}

function register(photo, set, current) {
  Object.assign(photo, { set, current, id: idOf(set, photo) });
  photosById.set(photo.id, photo);
  return photo;
}

for (const photo of fitted) register(photo, "fitted", classes[photo.label]);
for (const photo of tested) register(photo, "test", classes[photo.label]);

/** The test photos that earlier rounds have changed. `was` is the class that the data gives them. */
export const correctedEarlier = data.rounds.applied.map((change) => {
  const photo = photosById.get(idOf("test", change)) ?? register(change, "test", change.now);
  photo.was = change.was;
  return photo;
});

/** The kind of a test photo's answer. The figures leave out "lacking" photos, whose class the classifier lacks. */
export function outcomeOf({ label, answer }) {
  if (label >= data.known) return "lacking";
  if (answer === data.unsure) return "unsure";
  return answer === label ? "right" : "wrong";
}

export function surestFirst(photos) {
  return [...photos].sort((a, b) => b.confidence - a.confidence);
}
