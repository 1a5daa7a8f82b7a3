// Asking for the true size of a reference that was marked in an image.

import { formatCount, renderCheckbox, renderInput, showDialog, showToast } from "./controls.js";
import { h } from "./dom.js";
import { sendCommand } from "./server.js";
import { survey } from "./survey.js";

const MM_PER_INCH = 25.4;
const getDirectory = ({ name }) => name.slice(0, name.lastIndexOf("/") + 1);

// `points` are two ends of a length, or four corners of a rectangle.
export function askForScale(image, points) {
  const [unit, factor] = survey.units === "us" ? ["in", MM_PER_INCH] : ["mm", 1];
  const fields = points.length === 2 ? { length_mm: "Distance" } : { width_mm: "First edge", height_mm: "Second edge" };
  const isSimilar = (other) =>
    other !== image && getDirectory(other) === getDirectory(image) && String(other.size) === String(image.size);
  const similarImages = points.length === 2 ? survey.images.filter(isSimilar) : [];
  const renderLength = ([name, label]) =>
    renderInput(`${label} (${unit})`, { name, type: "number", min: 0, step: "any", required: true });
  const sharingLabel = `Also for ${
    formatCount(similarImages.length, "other image")
  } of this size in its directory, taken from the same distance`;
  const content = [
    h("div", { class: "columns" }, Object.entries(fields).map(renderLength)),
    similarImages.length > 0 && renderCheckbox(sharingLabel, { name: "isShared" }),
  ];
  showDialog("Set the scale", content, [["Set scale", async (values) => {
    const lengths = Object.fromEntries(Object.keys(fields).map((name) => [name, factor * values[name]]));
    const digests = [image, ...(values.isShared ? similarImages : [])].map(({ digest }) => digest);
    await sendCommand("SetScale", { digests, options: { points: points.flat(), ...lengths } });
    showToast(`Scale: ${survey.imagesByName.get(image.name).scale}.`);
  }]]);
}
