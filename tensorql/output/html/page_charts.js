// The pointer and the arrow keys reach a chart's points, and the filter and the selection show in it.
const isNumber = (value) => typeof value === "number";
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);

function placed(ring, [x, y]) {
  Object.assign(ring.style, { left: `${x}px`, top: `${y}px` });
  return ring;
}
const addRing = (element, className) => add(element.parentNode, "div", { className });

// `marks` gives the points that can be reached, each one's place and text, and optionally what up and down do.
function makeExplorable(element, title, marks, pick) {
  let current = -1;
  let cursor;
  const keys = `Arrow keys move between its points${pick ? ", and Enter selects one" : ""}.`;
  Object.assign(element, { tabIndex: 0, role: "application", ariaLabel: `${title}. ${keys}` });
  function leave() {
    if (cursor) hideTip();
    cursor = cursor?.remove();
  }
  function visit(mark) {
    if (mark === undefined) return;
    current = mark;
    const [x, y] = marks.place(current);
    cursor = placed(cursor ?? addRing(element, "cursor"), [x, y]);
    const { left, top } = element.getBoundingClientRect();
    showTip(marks.describe(current), left + x, top + y);
  }
  function visitNearest(event) {
    const { left, top } = element.getBoundingClientRect();
    const reachable = marks.reachable();
    const distances = reachable.map(marks.place).map(([x, y]) => Math.hypot(left + x - event.clientX, top + y - event.clientY));
    visit(reachable[distances.indexOf(least(distances))]);
  }
  function select() {
    if (!pick || !cursor) return;
    leave();
    pick(current);
  }
  // The tip is fixed to the window, so it follows the keyboard's point while that is in sight, and else goes.
  function onScroll() {
    const { top = -1, bottom } = cursor?.getBoundingClientRect() ?? {};
    if (element.matches(":focus-visible") && top > -1 && bottom < innerHeight + 1) visit(current);
    else leave();
  }
  element.onmousemove = visitNearest;
  element.onmouseleave = element.onblur = leave;
  addEventListener("scroll", onScroll);
  addEventListener("resize", leave);
  addEventListener("pointerdown", (event) => event.target === element || leave());
  element.onclick = (event) => (visitNearest(event), select());
  element.onfocus = () => {
    const reachable = marks.reachable();
    if (element.matches(":focus-visible")) visit([current, marks.first].find((mark) => reachable.includes(mark)) ?? reachable[0]);
  };
  element.onkeydown = (event) => {
    const reachable = marks.reachable();
    const along = (steps) => reachable[Math.max(0, Math.min(reachable.indexOf(current) + steps, reachable.length - 1))];
    const vertical = (step) => marks.vertical?.(current, step) ?? along(step * Math.ceil(reachable.length / 20));
    const moves = { ArrowLeft: along(-1), ArrowRight: along(1), ArrowUp: vertical(-1), ArrowDown: vertical(1), Home: reachable[0], End: reachable.at(-1) };
    if (event.key in moves) {
      visit(moves[event.key]);
      cursor?.scrollIntoView({ block: "nearest", inline: "nearest" });
      visit(moves[event.key]);
    } else if (event.key === "Enter") select();
    else if (event.key === "Escape") leave();
    else return;
    event.preventDefault();
  };
}

// `points` lists them `all`, and places each by shares. It returns a function that takes the filter and the selection.
function addChart(parent, title, drawing, points, { className = "", pick } = {}) {
  const canvas = add(add(parent, "div", { className: "plot" }), "canvas", { className });
  let kept = new Set(points.all);
  let selected = [];
  let rings = [];
  let surface;
  function draw() {
    if (!canvas.clientWidth) return;
    surface = surfaceOf(canvas, drawing);
    paint(surface, drawing, (point) => kept.has(point));
    rings.forEach((ring) => ring.remove());
    rings = selected.map((point) => placed(addRing(canvas, "chosen"), place(point)));
  }
  function place(point) {
    if (!surface) draw();
    const [shareX, shareY] = points.place(point);
    return [surface.x(shareX), surface.y(shareY)];
  }
  new ResizeObserver(draw).observe(canvas);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  matchMedia("print").addEventListener("change", draw);
  addEventListener("beforeprint", draw);
  makeExplorable(canvas, title, { ...points, place, reachable: () => [...kept] }, pick);
  return (keeps, isSelected) => {
    kept = new Set(points.all.filter(keeps));
    selected = points.all.filter(isSelected);
    draw();
  };
}

function addHeading(parent, { title, legend }) {
  const heading = add(parent, "h3", { textContent: title });
  for (const [tone, text] of legend) add(heading, "span", { className: `legend ${tone}`, textContent: text }).style.setProperty("--tone", data.lineColors[tone] ?? "");
}

// By row, from left to right.
function placesOf({ dots }) {
  const places = dots.flatMap(({ xs, ys, rows }) => rows.map((row, dot) => [row, [xs[dot], ys[dot]]]));
  return new Map(places.sort(([a, [ax]], [b, [bx]]) => ax - bx || a - b));
}

function describePoint({ quantity, statuses, values, limits, tones, ofRun }, row) {
  const verdict = { failed: "failed: ", passed: "passed: ", elsewhere: "met this limit, but failed the gate: " }[tones[row]] ?? "";
  const value = values[row] === null ? "" : `, ${ofRun ? "its own " : ""}${quantity} ${brief(values[row])}`;
  const limit = isNumber(limits?.[row]) ? `, limit ${brief(limits[row])}` : "";
  const run = ofRun?.[row] === "nan" ? "; the run holds NaN or infinity here" : isNumber(ofRun?.[row]) ? `; the run is off by ${brief(ofRun[row])}` : "";
  return `${verdict}${statuses[row]}${value}${limit}${run}`;
}

function addProfile(parent, profile, pick) {
  const { drawing, names, tones, first } = profile;
  addHeading(parent, drawing);
  const places = placesOf(drawing);
  // In a gate, up and down go from one failure to the next.
  function nextFailure(row, step) {
    const found = step > 0 ? tones.indexOf("failed", row + 1) : tones.slice(0, row).lastIndexOf("failed");
    return found < 0 ? row : found;
  }
  const points = {
    all: [...names.keys()],
    first,
    place: (row) => places.get(row),
    describe: (row) => `${names[row]}\n${describePoint(profile, row)}`,
    vertical: tones.includes("failed") ? nextFailure : undefined,
  };
  const show = addChart(parent, drawing.title, drawing, points, { className: "profile", pick: (row) => pick(names[row]) });
  return (keeps, label) => show((row) => keeps({ label: names[row] }), (row) => label !== null && sameTensor(names[row], label));
}

// A chart over steps, layers or runs has a point for each row of the table.
function addLines(parent, { drawing, tips }, labels, pick) {
  addHeading(parent, drawing);
  const places = placesOf(drawing);
  const points = { all: [...places.keys()], place: (row) => places.get(row), describe: (row) => tips[row] };
  const show = addChart(parent, drawing.title, drawing, points, { className: "lines", pick });
  return (keeps, label, at) => show((row) => keeps({ label: labels[row], row }), (row) => (at ? String(row) === at : label !== null && labels[row] === label));
}
