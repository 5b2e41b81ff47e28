// The address holds each section's view: `#section-2&filter.2=attn&sort.2=max_abs+desc`.
// `row` selects a tensor by its label, and `at` a row of the table by its number.
const VIEW_KEYS = ["filter", "status", "sort", "page", "row", "at"];
const address = () => new URLSearchParams(location.hash.slice(1));
const viewOf = (number) => Object.fromEntries(VIEW_KEYS.map((key) => [key, address().get(`${key}.${number}`) ?? ""]));

function keepInAddress(number, view) {
  const others = [...address()].filter(([key, value]) => value && !key.endsWith(`.${number}`));
  const own = VIEW_KEYS.filter((key) => view[key]).map((key) => [`${key}.${number}`, view[key]]);
  history.replaceState(null, "", `#section-${number}&${new URLSearchParams([...others, ...own])}`.replace(/&$/, ""));
}

function whereOf(label) {
  const [, name, pins] = label.match(LABEL);
  return [`name = '${name.replaceAll("'", "''")}'`, ...(pins?.match(/\w+=(?:'(?:[^']|'')*'|\d+)/g) ?? [])].join(" and ");
}

function addFigures(parent, { figures, figuresTitle }) {
  const heading = figures.length && figuresTitle ? add(parent, "h3") : {};
  const grid = add(parent, "div", { className: "figures" });
  const cards = figures.map((figure) => {
    const card = add(grid, "figure");
    const caption = add(card, "figcaption");
    add(caption, "code", { textContent: figure.name });
    caption.append(figure.caption);
    if (figure.cells?.[0]?.length) addHeatmap(card, figure);
    if (figure.counts?.some(Boolean)) addHistogram(card, figure);
    return card;
  });
  return (label) => {
    cards.forEach((card, at) => (card.hidden = label !== null && !sameTensor(figures[at].name, label)));
    const count = cards.filter((card) => !card.hidden).length;
    Object.assign(heading, { textContent: label === null ? figuresTitle : "Its figures", hidden: !count });
    return count;
  };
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
  const isUnpaired = ["missing", "extra", "shape"].includes(points[0]?.statuses[points[0].names.indexOf(label)]);
  if (nFigures) return;
  if (isGroup || isUnpaired) {
    const reason = isGroup ? "they are drawn for single tensors" : "its two sides cannot be compared";
    add(panel, "p", { textContent: `It has no figures, since ${reason}.` });
    return;
  }
  const { advice, statement } = section.howToDraw;
  add(panel, "p", { textContent: `This report has no figures for it. ${advice}` });
  if (statement) makeCopyable(add(panel, "pre", { textContent: `${statement} where ${whereOf(label)}` }));
}

function addSection(section, number) {
  const parent = document.getElementById(`section-${number}`);
  section.labels ??= section.columns.find((column) => column.title === "name").cells;
  let view;
  function change(changes) {
    show({ ...view, ...Object.fromEntries(Object.entries(changes).map(([key, value]) => [key, String(value)])) });
    keepInAddress(number, view);
  }
  for (const svg of parent.querySelectorAll("svg")) adoptSvg(svg, (row) => change({ at: row, row: "" }));
  for (const profile of section.profiles.filter(({ names, limits }) => names.length > (limits ? 0 : 1))) {
    addProfile(parent, profile, (label) => change({ row: label === view.row ? "" : label, at: "" }));
  }
  const panel = add(parent, "div", { className: "selection", role: "status" });
  const showRows = section.labels.length ? addTable(parent, section, change) : () => 0;
  const showFigures = addFigures(parent, section);

  function show(newView) {
    view = newView;
    const label = section.labels[parseInt(view.at)] ?? (view.row || null);
    const [nRows, nFigures] = [showRows(view), showFigures(label)];
    panel.replaceChildren();
    panel.hidden = label === null;
    if (label !== null) describeSelection(panel, section, label, nRows, nFigures, () => change({ row: "", at: "" }));
  }
  return () => {
    show(viewOf(number));
    parent.open ||= address().has(parent.id) || Object.values(view).some(Boolean);
    return address().has(parent.id) && (panel.hidden ? parent : panel);
  };
}

document.querySelectorAll("pre").forEach(makeCopyable);
const sections = data.sections.map(addSection);
const followAddress = () => sections.map((follow) => follow()).find(Boolean)?.scrollIntoView();
addEventListener("hashchange", followAddress);
followAddress();

// A link of the header changes its own section's view, and leaves those of the others.
for (const link of document.querySelectorAll("header a")) {
  link.onclick = (event) => {
    event.preventDefault();
    const number = link.hash.match(/\d+/)[0];
    const row = new URLSearchParams(link.hash).get(`row.${number}`);
    history.pushState(null, "", location.hash || "#");
    keepInAddress(number, { ...viewOf(number), ...(row && { row, at: "" }) });
    document.querySelector(`#section-${number} summary`).focus({ preventScroll: true });
    followAddress();
  };
}
