// Charts. Each has marks, which the pointer and the arrow keys both reach.
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const isNumber = (value) => typeof value === "number";
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const greatest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);

// `marks` gives their count, each one's place in the element and its text, and optionally what up and down do.
function makeExplorable(element, title, marks, pick) {
  let current = -1;
  const keys = `Arrow keys move between its points${pick ? ", and Enter selects one" : ""}.`;
  Object.assign(element, { tabIndex: 0, role: "application", ariaLabel: `${title}. ${keys}` });
  const cursor = add(element.parentNode, "div", { className: "cursor", hidden: true });
  function visit(mark) {
    current = Math.max(0, Math.min(mark, marks().count - 1));
    const [x, y] = marks().place(current);
    Object.assign(cursor.style, { left: `${x}px`, top: `${y}px` });
    cursor.hidden = false;
    const { left, top } = element.getBoundingClientRect();
    showTip(marks().describe(current), left + x, top + y);
  }
  function visitNearest(event) {
    const { left, top } = element.getBoundingClientRect();
    const { count, place } = marks();
    const distances = Array.from({ length: count }, (_, mark) => {
      const [x, y] = place(mark);
      return Math.hypot(left + x - event.clientX, top + y - event.clientY);
    });
    visit(distances.indexOf(least(distances)));
  }
  const leave = () => (hideTip(), (cursor.hidden = true));
  element.onmousemove = visitNearest;
  element.onmouseleave = element.onblur = leave;
  element.onclick = (event) => (visitNearest(event), pick?.(current));
  element.onfocus = () => element.matches(":focus-visible") && visit(current < 0 ? (marks().first ?? 0) : current);
  element.onkeydown = (event) => {
    const { count, vertical = (mark, step) => mark + step * Math.ceil(count / 20) } = marks();
    const moves = { ArrowLeft: current - 1, ArrowRight: current + 1, ArrowUp: vertical(current, -1), ArrowDown: vertical(current, 1), Home: 0, End: count };
    if (event.key in moves) {
      visit(moves[event.key]);
      cursor.scrollIntoView({ block: "nearest", inline: "nearest" });
      visit(current);
    } else if (event.key === "Enter") pick?.(current);
    else if (event.key === "Escape") leave();
    else return;
    event.preventDefault();
  };
}

// `paint` draws on a plot area, and returns the marks.
function addChart(parent, title, paint, { className = "", rightMargin = 12, pick } = {}) {
  const canvas = add(add(parent, "div", { className: "plot" }), "canvas", { className });
  let marks;
  function draw() {
    const { clientWidth: width, clientHeight: height } = canvas;
    if (!width) return;
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
    const area = { left: 58, top: 12, width: width - 58 - rightMargin, height: height - 38 };
    const x = (share) => area.left + share * area.width;
    const y = (share) => area.top + (1 - share) * area.height;
    const label = (text, atX, atY, textAlign, name = "faint") =>
      Object.assign(pen, { textAlign, fillStyle: color(name) }).fillText(text, atX, atY, textAlign === "right" ? atX : width - atX);
    marks = paint({
      pen, x, y, label, area,
      below: (text, share) => label(text, x(share), y(0) + 16, share === 0 ? "left" : share === 1 ? "right" : "center"),
      level(text, share) {
        Object.assign(pen, { fillStyle: color("line") }).fillRect(x(0), Math.round(y(share)), area.width, 1);
        label(text, x(0) - 6, y(share), "right");
      },
    });
  }
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  makeExplorable(canvas, title, () => marks ?? (draw(), marks), pick);
}

// Logarithmic for errors, with zero at the foot; linear for the likes of a cosine. The top is kept for what has no value.
function scaleOf(numbers) {
  const positive = numbers.filter((number) => number > 0);
  const [min, max] = [least(numbers), greatest(numbers)];
  if (min < 0 || (min > 0 && max < 10 * min && min < max)) {
    const step = 10 ** Math.floor(Math.log10(max - min || -min));
    const [low, high] = [Math.floor(min / step), Math.max(Math.ceil(max / step), Math.floor(min / step) + 1)];
    const share = (number) => 0.04 + (0.84 * (number / step - low)) / (high - low);
    const levels = Array.from({ length: high - low + 1 }, (_, at) => Number(((low + at) * step).toPrecision(10)));
    return { share, levels: levels.filter((_, at) => levels.length < 8 || at % 2 === 0) };
  }
  const high = positive.length ? Math.ceil(Math.log10(max)) : 0;
  const low = Math.min(high - 2, positive.length ? Math.floor(Math.log10(least(positive))) : -8);
  const levels = [0];
  for (let log = high; log >= low; log -= Math.ceil((high - low) / 7)) levels.push(10 ** Math.min(log, 308));
  return { share: (number) => (number ? 0.12 + (0.76 * (Math.log10(number) - low)) / (high - low) : 0), levels };
}

function describePoint({ quantity, statuses, values, limits, failed }, row) {
  const verdict = failed[row] === null ? "" : failed[row] ? "failed: " : "passed: ";
  const value = values[row] === null ? "" : `, ${quantity} ${brief(values[row])}`;
  return `${verdict}${statuses[row]}${value}${isNumber(limits?.[row]) ? `, limit ${brief(limits[row])}` : ""}`;
}

function addProfile(parent, profile, pick) {
  const { title, names, statuses, values, limits = [], failed, landmark } = profile;
  const kinds = names.map((_, row) => (failed[row] === null ? tone(statuses[row]) : failed[row] ? "failed" : "passed"));
  const present = ["passed", "equal", "close", "differs", "broken", "failed"].filter((kind) => kinds.includes(kind));
  const bounds = new Set(limits.filter(isNumber));
  const heading = add(parent, "h3", { textContent: title });
  for (const kind of [...present].reverse()) {
    add(heading, "span", { className: `legend ${kind}`, textContent: `${whole(kinds.filter((other) => other === kind).length)} ${kind}` });
  }
  if (bounds.size) add(heading, "span", { className: "legend limit", textContent: `limit ${bounds.size === 1 ? brief([...bounds][0]) : "for each row"}` });

  const scale = scaleOf([...values.filter(isNumber), ...bounds]);
  const heights = values.map((value) => (isNumber(value) ? scale.share(value) : 1));
  const paint = ({ pen, x, y, label, below, level, area }) => {
    const place = (row) => [x((row + 0.5) / names.length), y(heights[row])];
    for (const number of scale.levels) level(brief(number), scale.share(number));
    if (heights.includes(1)) level(statuses.some((status) => tone(status) === "broken") ? "broken" : "no value", 1);
    below("first", 0);
    below(`${whole(names.length)} ${names.length === 1 ? "row" : "rows"}${limits.length ? "" : ", by rel_l2"}`, 0.5);
    below("last", 1);
    const radius = Math.max(1.5, Math.min(4, area.width / names.length / 2));
    if (names.length <= area.width / 2 && !limits.length) {
      pen.beginPath();
      names.forEach((_, row) => values[row] !== null && pen.lineTo(...place(row)));
      Object.assign(pen, { strokeStyle: color("faint"), lineWidth: 0.5 }).stroke();
    }
    pen.beginPath();
    limits.forEach((limit, row) => {
      if (!isNumber(limit)) return;
      if (limit !== limits[row - 1]) pen.moveTo(x(row / names.length), y(scale.share(limit)));
      if (limit !== limits[row + 1]) pen.lineTo(x((row + 1) / names.length), y(scale.share(limit)));
    });
    pen.setLineDash([6, 4]);
    Object.assign(pen, { strokeStyle: color("limit"), lineWidth: 2 }).stroke();
    pen.setLineDash([]);
    for (const kind of present) {
      pen.fillStyle = color(kind);
      kinds.forEach((own, row) => {
        if (own !== kind) return;
        const [atX, atY] = place(row);
        const reach = Math.max(4, 1.4 * radius);
        pen.beginPath();
        // A diamond, so that a failure does not rest on colour alone.
        if (kind === "failed") for (const [dx, dy] of [[0, -1], [1, 0], [0, 1], [-1, 0]]) pen.lineTo(atX + dx * reach, atY + dy * reach);
        else pen.arc(atX, atY, kind === "broken" ? 4 : kind === "differs" ? Math.max(2.5, radius) : radius, 0, 2 * Math.PI);
        pen.fill();
      });
    }
    if (landmark) {
      const [marked, words] = landmark;
      const [[atX, atY], side] = [place(marked), marked < names.length / 2 ? 1 : -1];
      pen.beginPath();
      pen.arc(atX, atY, 9, 0, 2 * Math.PI);
      Object.assign(pen, { strokeStyle: color("ink"), lineWidth: 1.5 }).stroke();
      const room = (side > 0 ? x(1) - atX : atX - x(0)) - 13;
      const caption = [pen.measureText(words).width < room ? words : words.replace(/( at|:) .*/, " here"), atX + 13 * side, atY + (atY < 24 ? 13 : -13)];
      Object.assign(pen, { strokeStyle: color("card"), lineWidth: 4, textAlign: side > 0 ? "left" : "right" });
      pen.strokeText(...caption);
      label(...caption, pen.textAlign, "ink");
    }
    // In a gate, up and down go from one failure to the next.
    const nextFailure = (row, step) => {
      const found = step > 0 ? failed.indexOf(true, row + 1) : failed.slice(0, row).lastIndexOf(true);
      return found < 0 ? row : found;
    };
    const describe = (row) => `${names[row]}\n${describePoint(profile, row)}`;
    return { count: names.length, first: landmark?.[0], place, describe, vertical: failed.includes(true) ? nextFailure : undefined };
  };
  addChart(parent, title, paint, { className: "profile", pick: (row) => pick(names[row]) });
}

function addHistogram(parent, { name, edges, counts }) {
  const top = Math.max(1, Math.ceil(Math.log10(Math.max(...counts))));
  const scale = (log) => (log + 0.4) / (top + 0.4);
  addChart(parent, `Histogram of ${name}`, ({ pen, x, y, below, level, area }) => {
    for (let log = 0; log <= top; log += Math.ceil(top / 5)) level(log < 5 ? whole(10 ** log) : `1e${log}`, scale(log));
    pen.fillStyle = color("close");
    counts.forEach((count, bin) => {
      const height = count ? scale(Math.log10(count)) * area.height : 0;
      pen.fillRect(x(bin / counts.length), y(0), Math.max(1, area.width / counts.length - 1), -height);
    });
    for (const bin of new Set([0, counts.length >> 1, counts.length])) below(brief(edges[bin]), bin / counts.length);
    return {
      count: counts.length,
      place: (bin) => [x((bin + 0.5) / counts.length), y(0)],
      describe: (bin) => `${brief(edges[bin])} to ${brief(edges[bin + 1])}: ${whole(counts[bin])}`,
    };
  });
}

function shade(share) {
  const step = Math.min(Math.floor(share * (RAMP.length - 1)), RAMP.length - 2);
  const blend = share * (RAMP.length - 1) - step;
  return `rgb(${RAMP[step].map((from, channel) => from + blend * (RAMP[step + 1][channel] - from))})`;
}

function addHeatmap(parent, { name, row_edges: rows, column_edges: columns, cells }) {
  const [errors, across] = [cells.flat(), cells[0].length];
  const top = Math.max(0, greatest(errors.filter(isNumber)));
  const span = (edges, at) => `${edges[at]}:${edges[at + 1]}`;
  const paint = ({ pen, x, y, label, below, area }) => {
    const [width, height] = [area.width / across, area.height / cells.length];
    const place = (cell) => [x(0) + ((cell % across) + 0.5) * width, y(1) + (Math.floor(cell / across) + 0.5) * height];
    errors.forEach((error, cell) => {
      const [atX, atY] = place(cell);
      pen.fillStyle = isNumber(error) ? shade(top && error / top) : color("broken");
      pen.fillRect(Math.floor(atX - width / 2), Math.floor(atY - height / 2), Math.ceil(width), Math.ceil(height));
    });
    for (let up = 0; up < area.height; up++) {
      Object.assign(pen, { fillStyle: shade(up / area.height) }).fillRect(x(1) + 10, y(0) - up - 1, 8, 1.5);
    }
    label(brief(top), x(1) + 22, y(1) + 4, "left");
    label("0", x(1) + 22, y(0) - 4, "left");
    label("0", x(0) - 8, y(1) + 4, "right");
    label(whole(rows.at(-1)), x(0) - 8, y(0) - 4, "right");
    below("0", 0);
    if (!errors.every(isNumber)) below("red is NaN or inf", 0.5);
    below(whole(columns.at(-1)), 1);
    return {
      count: errors.length,
      first: errors.every(isNumber) ? errors.indexOf(top) : errors.findIndex((error) => !isNumber(error)),
      place,
      describe: (cell) => `[${span(rows, Math.floor(cell / across))}, ${span(columns, cell % across)}]: ${brief(errors[cell])}`,
      vertical: (cell, step) => (cell + step * across in errors ? cell + step * across : cell),
    };
  };
  addChart(parent, `Heatmap of ${name}`, paint, { rightMargin: 72 });
}

// A chart over steps, layers or runs arrives as SVG, with a title in each point.
function adoptSvg(svg, pick) {
  const points = [...svg.querySelectorAll("[data-row]")].sort((a, b) => a.cx.baseVal.value - b.cx.baseVal.value);
  const texts = points.map((point) => point.removeChild(point.firstChild).textContent);
  const marks = () => {
    const zoom = svg.clientWidth / svg.viewBox.baseVal.width;
    const place = (at) => [points[at].cx, points[at].cy].map((length) => zoom * length.baseVal.value);
    return { count: points.length, place, describe: (at) => texts[at] };
  };
  if (points.length) makeExplorable(svg, svg.ariaLabel, marks, (at) => pick(points[at].dataset.row));
}
