"use strict";
// Data reaches the page only as text nodes and canvas text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");
const PAGE_ROWS = 200;
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const byText = new Intl.Collator("en", { numeric: true }).compare;

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const tone = (status) => (data.broken.includes(status) ? "broken" : data.statuses.includes(status) ? status : "");
const color = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const whole = (number) => number.toLocaleString("en");

function brief(number) {
  if (typeof number !== "number" || number === 0) return String(number);
  const size = Math.abs(number);
  if (size < 1e-3 || size >= 1e5) return number.toExponential(2).replace(/\.?0+e/, "e");
  return String(Number(number.toPrecision(4)));
}

// Tables

function comparison(column, descending, statuses) {
  const sign = descending ? -1 : 1;
  const { cells, ranks } = column;
  if (cells === statuses) return (a, b) => sign * (data.statuses.indexOf(cells[a]) - data.statuses.indexOf(cells[b]));
  if (!ranks) return (a, b) => sign * byText(cells[a], cells[b]);
  // A broken row has no number, yet it must not sink out of sight: it leads in both directions.
  const band = (row) => (ranks[row] !== null ? 1 : !statuses || tone(statuses[row]) === "broken" ? 0 : 2);
  return (a, b) => band(a) - band(b) || sign * (ranks[a] - ranks[b]);
}

function drawTable(parent, { columns, isGate }) {
  const all = [...columns[0].cells.keys()];
  const statuses = columns.find((column) => column.title === "status")?.cells;
  const texts = columns.filter((column) => !column.ranks);
  const searchable = all.map((row) => texts.map((column) => column.cells[row]).join("\n").toLowerCase());
  const chosen = new Set();
  let sorted = all;
  let start = 0;

  add(parent, "h3", { textContent: isGate ? "Rows that failed" : "Rows" });
  const tools = add(parent, "div", { className: "tools" });
  const filter = add(tools, "input", { type: "search", placeholder: "Filter rows", ariaLabel: "Filter rows" });
  filter.oninput = () => show(0);
  for (const status of statuses ? data.statuses : []) {
    const count = statuses.filter((other) => other === status).length;
    if (!count || count === all.length) continue;
    const chip = add(tools, "button", { className: `chip ${tone(status)}`, textContent: `${whole(count)} ${status}` });
    chip.onclick = () => {
      if (!chosen.delete(status)) chosen.add(status);
      chip.ariaPressed = chosen.has(status);
      show(0);
    };
  }
  const count = add(tools, "span", { className: "count" });
  const paged = { hidden: all.length <= PAGE_ROWS };
  const back = add(tools, "button", { ...paged, textContent: "Previous", onclick: () => show(start - PAGE_ROWS) });
  const next = add(tools, "button", { ...paged, textContent: "Next", onclick: () => show(start + PAGE_ROWS) });

  const frame = add(parent, "div", { className: "rows" });
  const table = add(frame, "table");
  const head = add(add(table, "thead"), "tr");
  const body = add(table, "tbody");
  for (const column of columns) {
    const heading = add(head, "th", { className: column.ranks ? "number" : "" });
    add(heading, "button", { textContent: column.title });
    heading.onclick = () => {
      const descending = heading.ariaSort ? heading.ariaSort === "ascending" : Boolean(column.ranks);
      for (const other of head.children) other.ariaSort = null;
      heading.ariaSort = descending ? "descending" : "ascending";
      sorted = [...all].sort(comparison(column, descending, statuses));
      show(0);
    };
  }

  function show(from) {
    const words = filter.value.toLowerCase().split(/\s+/);
    const rows = sorted.filter(
      (row) => (!chosen.size || chosen.has(statuses[row])) && words.every((word) => searchable[row].includes(word)),
    );
    const shown = rows.slice(from, from + PAGE_ROWS);
    start = from;
    body.replaceChildren();
    for (const row of shown) {
      const line = add(body, "tr");
      for (const { cells, ranks } of columns) {
        const className = ranks ? "number" : cells === statuses ? tone(cells[row]) : cells[row].length > 48 ? "long" : "";
        add(line, "td", { className, textContent: cells[row] });
      }
    }
    const range = rows.length > PAGE_ROWS ? `${whole(from + 1)} to ${whole(from + shown.length)} of ` : "";
    count.textContent = `${range}${whole(rows.length)} ${rows.length === 1 ? "row" : "rows"}`;
    back.disabled = from === 0;
    next.disabled = from + PAGE_ROWS >= rows.length;
    frame.scrollTop = 0;
  }
  show(0);
  return (text) => {
    filter.value = filter.value === text ? "" : text;
    show(0);
  };
}

// Charts. `paint` draws on a plot area and returns what to say at a point of it, given as two shares.

function chart(canvas, paint, rightMargin = 12) {
  let area, describe;
  function draw() {
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    area = { left: 52, top: 10, width: width - 52 - rightMargin, height: height - 34 };
    const x = (share) => area.left + share * area.width;
    const y = (share) => area.top + (1 - share) * area.height;
    const label = (text, atX, atY, textAlign, name = "faint") =>
      Object.assign(pen, { textAlign, fillStyle: color(name) }).fillText(text, atX, atY);
    describe = paint({
      pen, x, y, label, area,
      below: (text, share) => label(text, x(share), y(0) + 14, share === 0 ? "left" : share === 1 ? "right" : "center"),
      level(text, share) {
        Object.assign(pen, { fillStyle: color("line") }).fillRect(x(0), Math.round(y(share)), area.width, 1);
        label(text, x(0) - 8, y(share), "right");
      },
    });
  }
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  canvas.onmouseleave = () => (tip.hidden = true);
  canvas.onmousemove = (event) => {
    const shares = [(event.offsetX - area.left) / area.width, (event.offsetY - area.top) / area.height];
    tip.hidden = !shares.every((share) => share >= 0 && share < 1);
    if (tip.hidden) return;
    tip.textContent = describe(...shares);
    tip.style.left = `${Math.max(0, Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 24))}px`;
    tip.style.top = `${event.clientY + 16}px`;
  };
}

function drawProfile(canvas, { names, statuses, errors, landmark }, pick) {
  const logs = errors.filter((error) => typeof error === "number" && error > 0).map(Math.log10);
  const low = logs.length ? Math.floor(logs.reduce((a, b) => Math.min(a, b))) : -8;
  const high = Math.max(low + 1, logs.length ? Math.ceil(logs.reduce((a, b) => Math.max(a, b))) : 0);
  const scale = (log) => 0.12 + (0.76 * (log - low)) / (high - low);
  const heights = errors.map((error) => (typeof error !== "number" ? 1 : error ? scale(Math.log10(error)) : 0));
  const place = (row) => (row + 0.5) / names.length;
  let pointed = null;
  canvas.onclick = () => tip.hidden || pick(names[pointed].replace(/ \[\w+=.*\]$/, ""));
  chart(canvas, ({ pen, x, y, label, below, level, area }) => {
    level("0", 0);
    for (let log = high; log >= low; log -= Math.ceil((high - low) / 7)) level(brief(10 ** log), scale(log));
    if (heights.includes(1)) level(errors.includes(null) ? "broken" : "inf", 1);
    below("first", 0);
    below(`rel_l2 of ${whole(names.length)} rows`, 0.5);
    below("last", 1);
    const radius = Math.max(1.5, Math.min(4, area.width / names.length / 2));
    if (names.length <= area.width / 2) {
      pen.beginPath();
      heights.forEach((height, row) => errors[row] !== null && pen.lineTo(x(place(row)), y(height)));
      Object.assign(pen, { strokeStyle: color("faint"), lineWidth: 0.5 }).stroke();
    }
    for (const name of ["equal", "close", "differs", "broken"]) {
      pen.fillStyle = color(name);
      heights.forEach((height, row) => {
        if (tone(statuses[row]) !== name) return;
        pen.beginPath();
        pen.arc(x(place(row)), y(height), name === "broken" ? 4 : radius, 0, 2 * Math.PI);
        pen.fill();
      });
    }
    if (landmark) {
      const [marked, words] = landmark;
      const [atX, atY, side] = [x(place(marked)), y(heights[marked]), place(marked) < 0.5 ? 1 : -1];
      pen.beginPath();
      pen.arc(atX, atY, 7, 0, 2 * Math.PI);
      Object.assign(pen, { strokeStyle: color("ink"), lineWidth: 1.5 }).stroke();
      const caption = [words, atX + 11 * side, atY + (atY < 24 ? 13 : -13)];
      Object.assign(pen, { strokeStyle: color("card"), lineWidth: 4, textAlign: side > 0 ? "left" : "right" });
      pen.strokeText(...caption);
      label(...caption, pen.textAlign, "ink");
    }
    return (across, down) => {
      const distance = (row) => Math.hypot((place(row) - across) * area.width, (1 - heights[row] - down) * area.height);
      pointed = heights.reduce((best, _, row) => (distance(row) < distance(best) ? row : best), 0);
      return `${names[pointed]}\n${statuses[pointed]}${errors[pointed] === null ? "" : `, rel_l2 ${brief(errors[pointed])}`}`;
    };
  });
}

function drawHistogram(canvas, { edges, counts }) {
  const top = Math.max(1, Math.ceil(Math.log10(Math.max(...counts))));
  const scale = (log) => (log + 0.4) / (top + 0.4);
  chart(canvas, ({ pen, x, y, below, level, area }) => {
    for (let log = 0; log <= top; log += Math.ceil(top / 5)) level(log < 5 ? whole(10 ** log) : `1e${log}`, scale(log));
    pen.fillStyle = color("close");
    counts.forEach((count, bin) => {
      const height = count ? scale(Math.log10(count)) * area.height : 0;
      pen.fillRect(x(bin / counts.length), y(0), Math.max(1, area.width / counts.length - 1), -height);
    });
    for (const bin of new Set([0, counts.length >> 1, counts.length])) below(brief(edges[bin]), bin / counts.length);
    return (across) => {
      const bin = Math.floor(across * counts.length);
      return `${brief(edges[bin])} to ${brief(edges[bin + 1])}: ${whole(counts[bin])}`;
    };
  });
}

function shade(share) {
  const step = Math.min(Math.floor(share * (RAMP.length - 1)), RAMP.length - 2);
  const blend = share * (RAMP.length - 1) - step;
  return `rgb(${RAMP[step].map((from, channel) => from + blend * (RAMP[step + 1][channel] - from))})`;
}

function drawHeatmap(canvas, { row_edges: rows, column_edges: columns, cells }) {
  const top = cells.flat().reduce((most, error) => (typeof error === "number" ? Math.max(most, error) : most), 0);
  const span = (edges, at) => `${edges[at]}:${edges[at + 1]}`;
  chart(canvas, ({ pen, x, y, label, below, area }) => {
    const [width, height] = [area.width / cells[0].length, area.height / cells.length];
    cells.forEach((line, row) =>
      line.forEach((error, column) => {
        pen.fillStyle = typeof error === "number" ? shade(top && error / top) : color("broken");
        pen.fillRect(Math.floor(x(0) + column * width), Math.floor(y(1) + row * height), Math.ceil(width), Math.ceil(height));
      }),
    );
    for (let up = 0; up < area.height; up++) {
      Object.assign(pen, { fillStyle: shade(up / area.height) }).fillRect(x(1) + 10, y(0) - up - 1, 8, 1.5);
    }
    label(brief(top), x(1) + 22, y(1) + 4, "left");
    label("0", x(1) + 22, y(0) - 4, "left");
    label("0", x(0) - 8, y(1) + 4, "right");
    label(whole(rows.at(-1)), x(0) - 8, y(0) - 4, "right");
    below("0", 0);
    if (cells.flat().some((error) => typeof error !== "number")) below("red is NaN or inf", 0.5);
    below(whole(columns.at(-1)), 1);
    return (across, down) => {
      const [row, column] = [Math.floor(down * cells.length), Math.floor(across * cells[0].length)];
      return `[${span(rows, row)}, ${span(columns, column)}]: ${brief(cells[row][column])}`;
    };
  }, 72);
}

data.sections.forEach((section, number) => {
  const parent = document.getElementById(`section-${number}`);
  let pick = () => {};
  if (section.profile?.names.length > 1) {
    const title = add(parent, "h3", { textContent: section.profile.title });
    for (const name of new Set(data.statuses.filter((status) => section.profile.statuses.includes(status)).map(tone))) {
      add(title, "span", { className: `legend ${name}`, textContent: name });
    }
    drawProfile(add(parent, "canvas", { className: "profile" }), section.profile, (name) => pick(name));
  }
  if (section.columns[0]?.cells.length) pick = drawTable(parent, section);
  if (section.figures.length && section.figuresTitle) add(parent, "h3", { textContent: section.figuresTitle });
  const figures = add(parent, "div", { className: "figures" });
  for (const figure of section.figures) {
    const card = add(figures, "figure");
    const caption = add(card, "figcaption");
    add(caption, "code", { textContent: figure.name });
    caption.append(figure.caption);
    if (figure.cells?.[0]?.length) drawHeatmap(add(card, "canvas"), figure);
    if (figure.counts?.some(Boolean)) drawHistogram(add(card, "canvas"), figure);
  }
});

for (const link of document.querySelectorAll("header a")) {
  link.onclick = () => void (document.querySelector(link.hash).open = true);
}
