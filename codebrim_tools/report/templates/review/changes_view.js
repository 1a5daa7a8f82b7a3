// The comparison with the previous survey, for the inspector to confirm or correct.

import { paginate, renderButton, renderEmptyState, renderSelect } from "./controls.js";
import { h } from "./dom.js";
import { renderSwatch } from "./finding_controls.js";
import { PAIR_PAGE_SIZE } from "./merges_view.js";
import { position, selectFinding, selectPage } from "./navigation.js";
import { renderCrop } from "./pictures.js";
import { connection, fetchJson, runJob, sendCommand } from "./server.js";
import { getFindingsByNumber, survey } from "./survey.js";

const CHANGE_ORDER = ["grown", "new", "not found again", "unchanged", "not photographed"];
let comparison = null;

export function compareSurveys() {
  if (survey.hasPrevious) runJob("comparison", async () => (comparison = await fetchJson("comparison", null)));
}

const isChangeConfirmed = ({ remark }) => remark.startsWith("confirmed by");

// Each entry is [previous side, current side, status].
function decideMatches(entries) {
  const decisions = entries.map(([previous, current, status]) => (
    {
      previous_survey: comparison.previousId,
      previous_number: previous?.number ?? null,
      number: current?.number ?? null,
      status,
    }
  ));
  runJob(Symbol("match"), async () => {
    await sendCommand("SetMatches", { decisions });
    comparison = await fetchJson("comparison?cached", null);
  });
}

function renderSide(side, title, labels, isCurrent) {
  if (!side) {
    return h(
      "figure",
      {},
      h("div", { class: "crop missing" }, "No image of this location"),
      h("figcaption", {}, title),
    );
  }
  const finding = isCurrent && side.number && getFindingsByNumber().get(side.number);
  const image = isCurrent ? survey.imagesByName.get(side.image.name) : side.image;
  const name = side.number ? `No. ${side.number}` : "no finding";
  return h(
    "figure",
    {},
    image && renderCrop({ image, xyxy: side.xyxy, labels, status: side.number ? "open" : "rejected" }),
    h(
      "figcaption",
      {},
      `${title}: `,
      finding ? renderButton(name, () => selectFinding(finding, { view: "review" }), { class: "link" }) : name,
      h("small", {}, side.size),
      h("small", {}, side.image.name),
    ),
  );
}

function renderCorrections({ previous, current, status }) {
  if (previous?.number && current?.number) {
    const otherStatus = status === "grown" ? "unchanged" : "grown";
    return [
      renderButton(`Mark ${otherStatus}`, () => decideMatches([[previous, current, otherStatus]])),
      renderButton("Different defects", () => decideMatches([[previous, current, "different"]])),
    ];
  }
  const unmatched = comparison.changes.filter((change) => change.previous?.number && !change.current?.number);
  const options = [
    ["", "None"],
    ...unmatched.map(({ previous: side, labels }) => [side.number, `No. ${side.number}, ${labels}`]),
  ];
  const matchNumber = (number) => number && decideMatches([[{ number: Number(number) }, current, "unchanged"]]);
  return current?.number && unmatched.length ? renderSelect("Same as previous", "", options, matchNumber) : null;
}

function renderChange(change) {
  const { previous, current, status, labels, remark } = change;
  return h(
    "section",
    {
      class: "pair",
      "aria-label": `${status}: ${current?.number ? `No. ${current.number}` : `previous No. ${previous.number}`}`,
    },
    h(
      "div",
      { class: "row" },
      h("h2", {}, renderSwatch(labels[0]), labels.join(", ")),
      h("span", { class: `badge push ${["new", "grown"].includes(status) ? "conflict" : ""}` }, status),
    ),
    h(
      "div",
      { class: "figures" },
      renderSide(previous, "Before", labels, false),
      renderSide(current, "Now", labels, true),
    ),
    h(
      "div",
      { class: "row" },
      renderButton(
        isChangeConfirmed(change) ? "Confirmed" : "Confirm",
        () => decideMatches([[previous, current, status]]),
        {
          icon: "accept",
          class: "accept",
          "aria-disabled": isChangeConfirmed(change),
        },
      ),
      renderCorrections(change),
    ),
    h("small", {}, remark),
  );
}

export function renderChangesView() {
  if (!survey.hasPrevious) {
    return renderEmptyState(
      "No previous survey",
      "To see what is new or has grown, start codebrim review DIR --previous EARLIER_DIR.",
    );
  }
  const isBusy = connection.runningJobs.has("comparison");
  const changes = (comparison?.changes ?? []).toSorted((a, b) =>
    CHANGE_ORDER.indexOf(a.status) - CHANGE_ORDER.indexOf(b.status)
  );
  const unconfirmed = changes.filter((change) => !isChangeConfirmed(change));
  const { pageItems, pager } = paginate(changes, PAIR_PAGE_SIZE, Number(position.page) || 0, selectPage);
  const confirmAll = () =>
    decideMatches(unconfirmed.map(({ previous, current, status }) => [previous, current, status]));
  return [
    h(
      "div",
      { class: "bar" },
      renderButton(isBusy ? "Comparing surveys…" : "Compare again", compareSurveys, { "aria-disabled": isBusy }),
      renderButton("Confirm all", confirmAll, { disabled: !unconfirmed.length }),
      h(
        "output",
        {},
        comparison &&
          `Against ${comparison.previousName}: ${changes.length - unconfirmed.length} of ${changes.length} confirmed`,
      ),
    ),
    h("div", { class: "page" }, h("div", { class: "pairs" }, pageItems.map(renderChange)), pager),
  ];
}
