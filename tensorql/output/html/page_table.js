// A section's table. It draws whatever view the address holds, and asks `change` for another.
const PAGE_ROWS = 200;
const byText = new Intl.Collator("en", { numeric: true }).compare;
const narrow = matchMedia("(max-width: 760px)");

function comparison(column, descending, statuses) {
  const sign = descending ? -1 : 1;
  const { cells, ranks } = column;
  if (cells === statuses) return (a, b) => sign * (data.statuses.indexOf(cells[a]) - data.statuses.indexOf(cells[b]));
  if (!ranks) return (a, b) => sign * byText(cells[a], cells[b]);
  // A broken row has no number, yet it must not sink out of sight: it leads in both directions.
  const band = (row) => (ranks[row] !== null ? 1 : !statuses || tone(statuses[row]) === "broken" ? 0 : 2);
  return (a, b) => band(a) - band(b) || sign * (ranks[a] - ranks[b]);
}

// On a narrow screen the numbers come before the type and the shape.
function arranged(columns, key) {
  const place = (column) => (column === key ? 0 : ["dtype", "shape"].includes(column.title) ? 2 : 1);
  return narrow.matches ? [...columns].sort((a, b) => place(a) - place(b)) : columns;
}

// Text that a spreadsheet would run as a formula, or take for a quoted field, stays text.
function asTsv(columns, rows) {
  const field = (text, isNumber) => (!isNumber && /^\s*[=+\-@"]/.test(text) && text !== "-" ? `'${text}` : text);
  const lines = rows.map((row) => columns.map(({ cells, ranks }) => field(cells[row], ranks)));
  return [columns.map(({ title }) => field(title)), ...lines].map((line) => line.join("\t")).join("\n");
}

// Its `show` returns the test of the filter, and how many rows the selection has.
function addTable(parent, section, change) {
  const { columns, labels, rowsTitle, facts } = section;
  const all = [...labels.keys()];
  const titled = (title) => columns.find((column) => column.title === title);
  const statuses = titled("status")?.cells;
  const key = titled("name") ?? titled("pattern") ?? columns[0];
  let view, rows;
  let isPrinting = false;

  // A gate that passed has no rows, and its filter serves the charts alone.
  const ofRows = { hidden: !all.length };
  add(parent, "h3", { ...ofRows, textContent: rowsTitle });
  const tools = add(parent, "div", { className: "tools" });
  const filter = add(tools, "input", { type: "search", placeholder: "Filter: 19 attn, *.bias, rel_l2>0.2", ariaLabel: "Filter rows" });
  const narrowTo = (changes) => change({ page: "", row: "", at: "", ...changes });
  const chosen = () => (statuses ? view.status.split(",").filter((status) => chips.has(status)) : []);
  filter.oninput = () => narrowTo({ filter: filter.value });
  const chips = new Map();
  for (const status of statuses ? data.statuses : []) {
    const count = statuses.filter((other) => other === status).length;
    if (!count || count === all.length) continue;
    const toggled = () => [...chips.keys()].filter((other) => chosen().includes(other) !== (other === status));
    const onclick = () => narrowTo({ status: toggled().join(",") });
    chips.set(status, add(tools, "button", { className: `chip ${tone(status)}`, textContent: `${whole(count)} ${status}`, onclick }));
  }
  const count = add(tools, "span", { ...ofRows, className: "count" });
  const page = () => Math.max(1, Math.min(parseInt(view.page) || 1, Math.ceil(rows.length / PAGE_ROWS)));
  const paged = { hidden: all.length <= PAGE_ROWS };
  const back = add(tools, "button", { ...paged, textContent: "Previous", onclick: () => change({ page: page() - 1 }) });
  const next = add(tools, "button", { ...paged, textContent: "Next", onclick: () => change({ page: page() + 1 }) });
  if (all.length) addCopyButton(tools, "Copy rows", () => asTsv(columns, rows));

  const advice = add(parent, "p", { className: "hint", role: "status" });
  const frame = add(parent, "div", { ...ofRows, className: "rows", tabIndex: 0 });
  const table = add(frame, "table");
  const head = add(add(table, "thead"), "tr");
  const body = add(table, "tbody");
  const headings = new Map();
  for (const column of columns) {
    const heading = add(head, "th", { className: column === key ? "key" : column.ranks ? "number" : "" });
    add(heading, "button", { textContent: column.title });
    heading.onclick = () => {
      const descending = heading.ariaSort ? heading.ariaSort === "ascending" : Boolean(column.ranks);
      change({ sort: `${column.title} ${descending ? "desc" : "asc"}`, page: "" });
    };
    headings.set(column, heading);
  }

  function addRow(row, order, isSelected) {
    const line = add(body, "tr", { className: isSelected ? "selected" : "" });
    for (const column of order) {
      const text = column.cells[row];
      if (column !== key) {
        const className = column.ranks ? "number" : column.cells === statuses ? tone(text) : text.length > 48 ? "long" : "";
        add(line, "td", { className, textContent: text });
        continue;
      }
      const onclick = () => change({ row: "", at: view.at === String(row) ? "" : row });
      const button = add(add(line, "td", { className: "key" }), "button", { onclick });
      for (const part of text.split(/(?<=[./])/)) button.append(part, document.createElement("wbr"));
    }
  }

  function show(newView) {
    view = newView;
    if (filter.value !== view.filter) filter.value = view.filter;
    const kept = chosen();
    const { keeps, hint } = filterOf(view.filter, kept, facts, all.length ? key.title.toLowerCase() : "name");
    const picked = view.at ? all.filter((row) => String(row) === view.at) : all.filter((row) => sameTensor(labels[row], view.row));
    rows = picked.length ? picked : all.filter((row) => keeps({ label: labels[row], row }));
    const isFound = rows.length || (!all.length && section.profiles[0].names.some((label) => keeps({ label })));
    advice.textContent = hint || (isFound ? "" : `No row matches. ${FILTER_HELP}`);
    advice.hidden = !advice.textContent;
    const [, title, direction] = view.sort.match(/^(.*) (asc|desc)$/) ?? [];
    if (titled(title)) rows.sort(comparison(titled(title), direction === "desc", statuses));
    for (const [column, heading] of headings) heading.ariaSort = column === titled(title) ? `${direction}ending` : null;
    for (const [status, chip] of chips) chip.ariaPressed = kept.includes(status);

    const order = isPrinting ? columns : arranged(columns, key);
    const from = isPrinting ? 0 : (page() - 1) * PAGE_ROWS;
    const shown = isPrinting ? rows : rows.slice(from, from + PAGE_ROWS);
    const hadFocus = body.contains(document.activeElement);
    if (order.some((column, at) => head.children[at] !== headings.get(column))) head.append(...order.map((column) => headings.get(column)));
    body.replaceChildren();
    for (const row of shown) addRow(row, order, picked.length > 0);
    if (hadFocus) body.querySelector("button")?.focus({ preventScroll: true });
    const range = rows.length > shown.length ? `${whole(from + 1)} to ${whole(from + shown.length)} of ` : "";
    count.textContent = `${range}${whole(rows.length)} ${rows.length === 1 ? "row" : "rows"}`;
    back.disabled = from === 0;
    next.disabled = from + PAGE_ROWS >= rows.length;
    frame.scrollTop = 0;
    return { keeps, nRows: picked.length };
  }
  narrow.addEventListener("change", () => show(view));
  addEventListener("beforeprint", () => ((isPrinting = true), show(view)));
  addEventListener("afterprint", () => ((isPrinting = false), show(view)));
  return show;
}
