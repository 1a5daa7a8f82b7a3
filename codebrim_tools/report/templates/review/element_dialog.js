// Adding, editing and importing the elements of the structure.

import { document } from "./browser.js";
import { renderInput, renderSelect, showDialog } from "./controls.js";
import { h } from "./dom.js";
import { runJob, sendCommand } from "./server.js";
import { survey } from "./survey.js";

const MATERIALS = ["reinforced concrete", "prestressed concrete"];
const QUANTITY_UNITS = ["m²", "ft²", "m", "ft", "each"];

export function showElementDialog(element) {
  const renderChoice = (label, name, values, value = element?.[name] ?? values[0]) =>
    renderSelect(label, value, [...new Set([...values, value])].map((option) => [option, option]), null, { name });
  const renderNumber = (label, name, value, required) =>
    renderInput(label, { name, value, required, type: "number", min: 0, step: "any" });
  const content = [
    h(
      "div",
      { class: "columns" },
      renderInput("Number", { name: "number", value: element?.number, required: true }),
      renderInput("Name", { name: "name", value: element?.name, required: true }),
      renderChoice("Material", "material", MATERIALS),
      renderChoice("Direction of its length", "axis", ["horizontal", "vertical"]),
      renderNumber("Total quantity", "quantity", element?.total_quantity, true),
      renderChoice("Unit", "unit", QUANTITY_UNITS, element?.unit ?? QUANTITY_UNITS[Number(survey.units === "us")]),
    ),
    renderInput("Images: names, directories or patterns, separated by ;", {
      name: "images",
      value: element?.patterns.join("; "),
    }),
    h(
      "p",
      { class: "quiet" },
      "Your own quantities, if given, replace the computed ones. An empty CS 1 is the remainder.",
    ),
    h(
      "div",
      { class: "edges" },
      [1, 2, 3, 4].map((state) =>
        renderNumber(`CS ${state}`, `cs${state}`, element?.inspector_quantities?.[state - 1])
      ),
    ),
  ];
  const saveCells = (cells) => sendCommand("SaveElement", { id: element?.id ?? null, cells });
  const confirmDeletion = () =>
    showDialog(`Delete ${element.id}?`, h("p", {}, "Its images will have no element."), [[
      "Delete",
      () => saveCells(null),
    ]]);
  showDialog(element ? `Element ${element.id}` : "Add an element", content, [
    ["Save", saveCells],
    ...(element ? [["Delete", confirmDeletion]] : []),
  ]);
}

export function importElementFile() {
  const input = Object.assign(document.createElement("input"), { type: "file", accept: ".csv,.xlsx,.txt,.tsv" });
  input.onchange = () => {
    const [[file], reader] = [input.files, new FileReader()];
    reader.onload = () =>
      runJob(
        "import",
        () => sendCommand("ImportElements", { name: file.name, content: reader.result.split(",")[1] ?? "" }),
      );
    reader.readAsDataURL(file);
  };
  input.click();
}
