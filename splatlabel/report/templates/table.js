// The table of scans. The form contains the whole view state and the URL fragment copies it, so links and the
// browser's history restore the view.
"use strict";
const PAGE_SIZE = 50;
const getElement = (id) => document.getElementById(id);
const { listHeader, columns, rows } = JSON.parse(getElement("table").textContent);
const form = getElement("filter");
const fields = form.elements;
const sortButtons = document.querySelectorAll("[data-sort]");
const collator = new Intl.Collator("en", { numeric: true });
const findColumnIndex = (score) => columns.findIndex((column) => column.score === score);
let matchingRows = [];

for (const row of rows) {
  row.remarks = row.reason || row.flags.join(" ") || null;
  row.searchText = [row.segment, row.source, row.state, row.remarks, row.preset].join("\n").toLowerCase();
}

function filterRows(view) {
  const searchTerms = view.search.toLowerCase().split(/\s+/);
  const columnIndex = findColumnIndex(view.score);
  const limit = Number(view.limit);
  const isWithinLimit = (score) => score !== null && (view.comparison === "<" ? score < limit : score > limit);
  return rows.filter(
    (row) =>
      (!view.state || view.state.includes(row.state)) &&
      (!view.flag || row.flags.includes(view.flag)) &&
      (!view.group || row.group === Number(view.group)) &&
      (!view.limit || isWithinLimit(row.scores[columnIndex])) &&
      searchTerms.every((term) => row.searchText.includes(term)),
  );
}

// Unless `view.reverse` is set, a numeric column is sorted worst first and a text column alphabetically.
function isAscending(view) {
  const isAscendingByDefault = columns[findColumnIndex(view.sort)]?.higher_is_better ?? view.sort !== "seconds";
  return isAscendingByDefault !== Boolean(view.reverse);
}

// Rows without a value are last in both directions.
function sortRows(unsortedRows, view) {
  if (!view.sort) return view.reverse ? unsortedRows.toReversed() : unsortedRows;
  const columnIndex = findColumnIndex(view.sort);
  const getSortValue = (row) => (columnIndex < 0 ? row[view.sort] : row.scores[columnIndex]) ?? null;
  const sign = isAscending(view) ? 1 : -1;
  return unsortedRows.toSorted((leftRow, rightRow) => {
    const left = getSortValue(leftRow);
    const right = getSortValue(rightRow);
    if (left === null || right === null) return (left === null) - (right === null);
    return sign * (typeof left === "string" ? collator.compare(left, right) : left - right);
  });
}

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function createRowElement(row) {
  const createNumberCell = (text) => createElement("td", { className: "number" }, text);
  const link = createElement("a", { href: row.page, title: row.source }, row.segment);
  const flags = row.flags.flatMap((flag) => [createElement("span", { className: "flag" }, flag), " "]);
  // A scan with a reason has no scores, so the reason spans their columns.
  const scores = row.reason ? [] : row.scores;
  const colSpan = row.reason ? 1 + columns.length : 1;
  return createElement(
    "tr",
    {},
    createElement("td", { className: "name" }, link),
    createElement("td", {}, createElement("span", { className: `badge ${row.state}` }, row.state)),
    createElement("td", {}, row.preset),
    createElement("td", { className: "remarks", title: row.remarks ?? "", colSpan }, row.reason, ...flags),
    ...scores.map((score, index) => createNumberCell(score?.toFixed(columns[index].decimals) ?? "–")),
    createNumberCell(row.seconds),
  );
}

function getListableRows() {
  return matchingRows.filter((row) => row.isListable);
}

function renderListControls() {
  const listableRows = getListableRows();
  const flaggedOrUnlabelledCount = listableRows.filter((row) => row.state !== "sound").length;
  const excludedCount = matchingRows.length - listableRows.length;
  const warnings = [
    flaggedOrUnlabelledCount && `Includes ${flaggedOrUnlabelledCount} flagged or unlabelled.`,
    excludedCount && `Excludes ${excludedCount} whose name is not a valid segment id.`,
  ];
  getElement("list-warning").value = warnings.filter(Boolean).join(" ");
  getElement("save").disabled = !listableRows.length;
}

function renderTable() {
  const view = Object.fromEntries(new FormData(form));
  matchingRows = sortRows(filterRows(view), view);
  const start = PAGE_SIZE * (Number(view.page) || 0);
  const pageRows = matchingRows.slice(start, start + PAGE_SIZE);
  getElement("rows").replaceChildren(...pageRows.map(createRowElement));
  const end = start + pageRows.length;
  const rangeText = pageRows.length ? `${start + 1}–${end} of ${matchingRows.length}` : "No scan matches";
  getElement("count").value = view.group ? `${rangeText} with the same reason` : rangeText;
  getElement("previous").disabled = start === 0;
  getElement("next").disabled = start + PAGE_SIZE >= matchingRows.length;
  const sortDirection = isAscending(view) ? "ascending" : "descending";
  for (const button of sortButtons) {
    button.parentNode.ariaSort = button.dataset.sort === view.sort ? sortDirection : null;
  }
  renderListControls();
}

// The view returns to the first page unless `changes` sets `page`.
function updateView(changes) {
  for (const [name, value] of Object.entries({ page: "", ...changes })) fields[name].value = value;
  renderTable();
  const nonEmptyFields = [...new FormData(form)].filter(([, value]) => value);
  history.replaceState(null, "", `#${new URLSearchParams(nonEmptyFields)}`);
}

function loadView(fragment) {
  const parameters = new URLSearchParams(fragment.slice(1));
  for (const field of fields) {
    if (field.name) field.value = parameters.get(field.name) ?? "";
    if (field.selectedIndex < 0) field.selectedIndex = 0;
  }
  renderTable();
}

function changePage(offset) {
  updateView({ page: Number(fields.page.value) + offset });
  getElement("scans").scrollIntoView();
}

function saveSegmentList() {
  const lines = [listHeader, ...getListableRows().map((row) => row.segment), ""];
  const href = URL.createObjectURL(new Blob([lines.join("\n")], { type: "text/plain" }));
  createElement("a", { href, download: "segments.txt" }).click();
}

form.oninput = () => updateView({});
form.onsubmit = (event) => event.preventDefault();
for (const button of sortButtons) {
  const { sort } = button.dataset;
  button.onclick = () => updateView({ sort, reverse: fields.sort.value === sort && !fields.reverse.value ? "1" : "" });
}
getElement("clear").onclick = () => {
  loadView("");
  updateView({});
};
getElement("previous").onclick = () => changePage(-1);
getElement("next").onclick = () => changePage(1);
getElement("save").onclick = saveSegmentList;
window.onhashchange = () => {
  loadView(location.hash);
  getElement("scans").scrollIntoView();
};
loadView(location.hash);
