// Charts arrive laid out as marks. This paints them, and lets the pointer and the arrow keys reach their points.
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const DIAMOND = [[0, -1.4], [1.4, 0], [0, 1.4], [-1.4, 0]];
const isNumber = (value) => typeof value === "number";
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);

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

function shade(share) {
  const step = Math.min(Math.floor(share * (RAMP.length - 1)), RAMP.length - 2);
  const blend = share * (RAMP.length - 1) - step;
  return `rgb(${RAMP[step].map((from, channel) => from + blend * (RAMP[step + 1][channel] - from))})`;
}

// Size a canvas for the screen. `x` and `y` turn the shares that marks are placed by into pixels.
function surfaceOf(canvas, drawing) {
  const { clientWidth: width, clientHeight: height } = canvas;
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  Object.assign(pen, { font: "11px system-ui, sans-serif", textBaseline: "middle" });
  const rightMargin = drawing.cells ? 72 : 12;
  const x = (share) => 58 + share * (width - 58 - rightMargin);
  const y = (share) => 12 + (1 - share / drawing.height) * (height - 38);
  function label(text, atX, atY, textAlign, tone = "faint") {
    Object.assign(pen, { textAlign, fillStyle: color(tone) });
    pen.fillText(text, atX, atY, textAlign === "right" ? atX : width - atX);
  }
  return { pen, x, y, label };
}

function paintAxes({ pen, x, y, label }, { levels, ticks }) {
  for (const [at, text] of levels) {
    pen.fillStyle = color("line");
    pen.fillRect(x(0), Math.round(y(at)), x(1) - x(0), 1);
    label(text, x(0) - 6, y(at), "right");
  }
  for (const [at, text] of ticks) label(text, x(at), y(0) + 16, at === 0 ? "left" : at === 1 ? "right" : "center");
}

function paintBars({ pen, x, y }, heights) {
  const width = (x(1) - x(0)) / heights.length;
  pen.fillStyle = color("close");
  heights.forEach((height, bar) => pen.fillRect(x(0) + bar * width, y(0), Math.max(1, width - 1), y(height) - y(0)));
}

function paintCells({ pen, x, y, label }, { shades, top }) {
  const width = (x(1) - x(0)) / shades[0].length;
  const height = (y(0) - y(1)) / shades.length;
  shades.forEach((row, down) =>
    row.forEach((share, across) => {
      pen.fillStyle = share === null ? color("broken") : shade(share);
      pen.fillRect(Math.floor(x(0) + across * width), Math.floor(y(1) + down * height), Math.ceil(width), Math.ceil(height));
    }),
  );
  for (let up = 0; up < y(0) - y(1); up++) {
    pen.fillStyle = shade(up / (y(0) - y(1)));
    pen.fillRect(x(1) + 10, y(0) - up - 1, 8, 1.5);
  }
  label(brief(top), x(1) + 22, y(1) + 4, "left");
  label("0", x(1) + 22, y(0) - 4, "left");
  if (shades.flat().includes(null)) label("red: NaN, inf", x(1) + 4, y(0) + 16, "left", "broken");
}

function paintStroke({ pen, x, y }, { tone, xs, ys }) {
  pen.beginPath();
  xs.forEach((at, point) => pen.lineTo(x(at), y(ys[point])));
  pen.setLineDash(tone === "limit" ? [6, 4] : []);
  Object.assign(pen, { strokeStyle: color(tone), lineWidth: tone === "limit" ? 2 : 0.5 }).stroke();
  pen.setLineDash([]);
}

function paintDots({ pen, x, y }, { tone, xs, ys }, radius) {
  const size = Math.max(radius, { failed: 4, broken: 4, differs: 2.5 }[tone] ?? 0);
  pen.fillStyle = color(tone);
  xs.forEach((at, dot) => {
    pen.beginPath();
    // A failure is a diamond, so that it does not rest on colour alone.
    if (tone === "failed") for (const [dx, dy] of DIAMOND) pen.lineTo(x(at) + dx * size, y(ys[dot]) + dy * size);
    else pen.arc(x(at), y(ys[dot]), size, 0, 2 * Math.PI);
    pen.fill();
  });
}

function paintCallout({ pen, x, y, label }, [shareX, shareY, words]) {
  const atX = x(shareX);
  const atY = y(shareY);
  const side = shareX < 0.5 ? 1 : -1;
  pen.beginPath();
  pen.arc(atX, atY, 9, 0, 2 * Math.PI);
  Object.assign(pen, { strokeStyle: color("ink"), lineWidth: 1.5 }).stroke();
  const room = (side > 0 ? x(1) - atX : atX - x(0)) - 13;
  const text = pen.measureText(words).width < room ? words : words.replace(/( at|:) .*/, " here");
  const caption = [text, atX + 13 * side, atY + (atY < 24 ? 13 : -13)];
  Object.assign(pen, { strokeStyle: color("card"), lineWidth: 4, textAlign: side > 0 ? "left" : "right" });
  pen.strokeText(...caption);
  label(...caption, pen.textAlign, "ink");
}

function paint(surface, drawing) {
  paintAxes(surface, drawing);
  paintBars(surface, drawing.bars);
  if (drawing.cells) paintCells(surface, drawing.cells);
  for (const stroke of drawing.strokes) paintStroke(surface, stroke);
  const nDots = drawing.dots.reduce((count, dots) => count + dots.xs.length, 0);
  const radius = Math.max(1.5, Math.min(4, (surface.x(1) - surface.x(0)) / nDots / 2));
  for (const dots of drawing.dots) paintDots(surface, dots, radius);
  if (drawing.callout) paintCallout(surface, drawing.callout);
}

// `points` is what `makeExplorable` takes as marks, with each place as shares.
function addChart(parent, title, drawing, points, { className = "", pick } = {}) {
  const canvas = add(add(parent, "div", { className: "plot" }), "canvas", { className });
  let surface;
  function draw() {
    if (!canvas.clientWidth) return;
    surface = surfaceOf(canvas, drawing);
    paint(surface, drawing);
  }
  function place(point) {
    if (!surface) draw();
    const [shareX, shareY] = points.place(point);
    return [surface.x(shareX), surface.y(shareY)];
  }
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  makeExplorable(canvas, title, () => ({ ...points, place }), pick);
}

function describePoint({ quantity, statuses, values, limits, failed }, row) {
  const verdict = failed[row] === null ? "" : failed[row] ? "failed: " : "passed: ";
  const value = values[row] === null ? "" : `, ${quantity} ${brief(values[row])}`;
  return `${verdict}${statuses[row]}${value}${isNumber(limits?.[row]) ? `, limit ${brief(limits[row])}` : ""}`;
}

function addProfile(parent, profile, pick) {
  const { drawing, names, failed, first } = profile;
  const heading = add(parent, "h3", { textContent: drawing.title });
  for (const [tone, text] of drawing.legend) add(heading, "span", { className: `legend ${tone}`, textContent: text });
  const places = Array(names.length);
  for (const { xs, ys, rows } of drawing.dots) rows.forEach((row, dot) => (places[row] = [xs[dot], ys[dot]]));
  // In a gate, up and down go from one failure to the next.
  function nextFailure(row, step) {
    const found = step > 0 ? failed.indexOf(true, row + 1) : failed.slice(0, row).lastIndexOf(true);
    return found < 0 ? row : found;
  }
  const points = {
    count: names.length,
    first,
    place: (row) => places[row],
    describe: (row) => `${names[row]}\n${describePoint(profile, row)}`,
    vertical: failed.includes(true) ? nextFailure : undefined,
  };
  addChart(parent, drawing.title, drawing, points, { className: "profile", pick: (row) => pick(names[row]) });
}

function addHistogram(parent, { name, edges, counts, drawing }) {
  addChart(parent, `Histogram of ${name}`, drawing, {
    count: counts.length,
    place: (bin) => [(bin + 0.5) / counts.length, 0],
    describe: (bin) => `${brief(edges[bin])} to ${brief(edges[bin + 1])}: ${whole(counts[bin])}`,
  });
}

function addHeatmap(parent, { name, row_edges: rows, column_edges: columns, cells, drawing }) {
  const errors = cells.flat();
  const shades = drawing.cells.shades.flat();
  const across = cells[0].length;
  const span = (edges, at) => `${edges[at]}:${edges[at + 1]}`;
  addChart(parent, `Heatmap of ${name}`, drawing, {
    count: errors.length,
    first: shades.indexOf(shades.includes(null) ? null : 1),
    place: (cell) => [((cell % across) + 0.5) / across, 1 - (Math.floor(cell / across) + 0.5) / cells.length],
    describe: (cell) => `[${span(rows, Math.floor(cell / across))}, ${span(columns, cell % across)}]: ${brief(errors[cell])}`,
    vertical: (cell, step) => (cell + step * across in errors ? cell + step * across : cell),
  });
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
