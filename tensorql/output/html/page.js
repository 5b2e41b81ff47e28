// The address holds each section's view: `#section-2&filter.2=attn&sort.2=max_abs+desc`.
// `row` selects a tensor by its label, and `at` a row of the table by its number.
const VIEW_KEYS = ["filter", "status", "sort", "page", "row", "at"];
const address = () => new URLSearchParams(location.hash.slice(1));
const viewOf = (number) => Object.fromEntries(VIEW_KEYS.map((key) => [key, address().get(`${key}.${number}`) ?? ""]));

// Each view is an entry in the history, so that Back undoes it. Typing one filter makes only one.
function keepInAddress(number, view, isTyping = false) {
  const others = [...address()].filter(([key, value]) => value && !key.endsWith(`.${number}`));
  const own = VIEW_KEYS.filter((key) => view[key]).map((key) => [`${key}.${number}`, view[key]]);
  const state = { typingIn: isTyping ? number : null };
  const keep = isTyping && history.state?.typingIn === number ? "replaceState" : "pushState";
  history[keep](state, "", `#section-${number}&${new URLSearchParams([...others, ...own])}`.replace(/&$/, ""));
}

function whereOf(label) {
  const [, name, pins] = label.match(LABEL);
  return [`name = '${name.replaceAll("'", "''")}'`, ...(pins?.match(/\w+=(?:'(?:[^']|'')*'|\d+)/g) ?? [])].join(" and ");
}

function describeSelection(panel, section, label, nRows, nFigures, clear) {
  const title = add(panel, "div", { className: "tools" });
  add(title, "code", { textContent: label || "One row" });
  if (label) addCopyButton(title, "Copy name", () => label.match(LABEL)[1]);
  add(title, "button", { textContent: "Show all", onclick: clear });
  const points = section.profiles.filter(({ names }) => names.includes(label));
  for (const profile of points) add(panel, "p", { textContent: describePoint(profile, profile.names.indexOf(label)) });
  if (!nRows && section.labels.length) add(panel, "p", { textContent: "It is not among the rows of this table." });
  const isGroup = !section.columns.some((column) => column.title === "name") && (nRows > 0 || /^(all$|\w+=)/.test(label));
  const status = section.facts.get("status")?.of({ label });
  const isUnpaired = ["missing", "extra", "shape", "unchecked"].includes(status);
  if (nFigures) return;
  if (isGroup || isUnpaired) {
    const reason = isGroup ? "they are drawn for single tensors" : "its two sides cannot be compared";
    add(panel, "p", { textContent: `It has no figures, since ${reason}.` });
    return;
  }
  const { advice, statement } = section.howToDraw;
  // A backslash may spell a character that the name does not have as such.
  const isOffered = statement && !label.includes("\\");
  add(panel, "p", { textContent: `This report has no figures for it. ${isOffered || !statement ? advice : ""}` });
  if (isOffered) makeCopyable(add(panel, "pre", { className: "statement", textContent: `${statement} where ${whereOf(label)}` }));
}

// The selection's row lies below its panel, and should be in sight too.
function reveal(panel) {
  panel.parentNode.querySelector("tr.selected")?.scrollIntoView({ block: "nearest" });
  const { top, bottom } = panel.getBoundingClientRect();
  if (top < 0 || bottom > innerHeight) panel.scrollIntoView();
}

function addSection(section, number) {
  const parent = document.getElementById(`section-${number}`);
  section.labels ??= section.columns.find((column) => column.title === "name").cells;
  section.facts = factsOf(section);
  let view;
  function change(changes) {
    show({ ...view, ...Object.fromEntries(Object.entries(changes).map(([key, value]) => [key, String(value)])) });
    keepInAddress(number, view, "filter" in changes);
    if (!panel.hidden && ("row" in changes || "at" in changes)) reveal(panel);
  }
  const profiles = section.profiles.filter(({ names, limits }) => names.length > (limits ? 0 : 1));
  const charts = [
    ...section.charts.map((chart) => addLines(parent, chart, section.labels, (row) => change({ at: row, row: "" }))),
    ...profiles.map((profile) => addProfile(parent, profile, (label) => change({ row: label === view.row ? "" : label, at: "" }))),
  ];
  const panel = add(parent, "div", { className: "selection", role: "status" });
  const showRows = section.labels.length || profiles.length ? addTable(parent, section, change) : () => ({ keeps: () => true, nRows: 0 });
  const showFigures = addFigures(parent, section);

  function show(newView) {
    view = newView;
    const label = section.labels[parseInt(view.at)] ?? (view.row || null);
    const { keeps, nRows } = showRows(view);
    const nFigures = showFigures(keeps, label);
    for (const showChart of charts) showChart(keeps, label, view.at);
    panel.replaceChildren();
    panel.hidden = label === null;
    if (label !== null) describeSelection(panel, section, label, nRows, nFigures, () => change({ row: "", at: "" }));
  }
  return () => {
    parent.open ||= address().has(parent.id) || Object.values(viewOf(number)).some(Boolean);
    show(viewOf(number));
    return address().has(parent.id) && (panel.hidden ? parent : panel);
  };
}

// Paper has every section open. This comes before the charts, which then have a width to be drawn at.
let closed = [];
addEventListener("beforeprint", () => (closed = [...document.querySelectorAll("details:not([open])")]).forEach((part) => (part.open = true)));
addEventListener("afterprint", () => closed.forEach((part) => (part.open = false)));

document.querySelectorAll("pre.statement, pre.steps").forEach(makeCopyable);
const sections = data.sections.map(addSection);
const followAddress = () => sections.map((follow) => follow()).find(Boolean)?.scrollIntoView();
addEventListener("popstate", followAddress);
followAddress();

// A link of the header changes its own section's view, and leaves those of the others.
for (const link of document.querySelectorAll("header a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const number = link.hash.match(/\d+/)[0];
    const row = new URLSearchParams(link.hash).get(`row.${number}`);
    keepInAddress(number, { ...viewOf(number), ...(row && { row, at: "" }) });
    document.querySelector(`#section-${number} summary`).focus({ preventScroll: true });
    followAddress();
  };
}
