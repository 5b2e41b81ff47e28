// Charts arrive laid out as marks. This paints them on a canvas.
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const DIAMOND = [[0, -1.4], [1.4, 0], [0, 1.4], [-1.4, 0]];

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
  // A label stays inside the chart, and is left out where it would run into the one before.
  let free = 0;
  for (const [at, text] of ticks) {
    const width = Math.min(pen.measureText(text).width, x(1) - x(0));
    const left = Math.max(x(0), Math.min(x(at) - width / 2, x(1) - width));
    if (left < free) continue;
    label(text, left, y(0) + 16, "left");
    free = left + width + 10;
  }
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
  Object.assign(pen, { strokeStyle: color(tone), lineWidth: { limit: 2, run: 2, faint: 0.5 }[tone] ?? 1.2 }).stroke();
  pen.setLineDash([]);
}

function paintDots({ pen, x, y }, { tone, xs, ys, rows }, radius, keeps) {
  const size = Math.max(radius, { failed: 4, broken: 4, elsewhere: 3, differs: 2.5 }[tone] ?? 0);
  pen.fillStyle = color(tone);
  xs.forEach((at, dot) => {
    pen.globalAlpha = keeps(rows[dot]) ? 1 : 0.12;
    pen.beginPath();
    // A failure is a diamond, so that it does not rest on colour alone.
    if (tone === "failed") for (const [dx, dy] of DIAMOND) pen.lineTo(x(at) + dx * size, y(ys[dot]) + dy * size);
    else pen.arc(x(at), y(ys[dot]), size, 0, 2 * Math.PI);
    pen.fill();
  });
  pen.globalAlpha = 1;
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

// The dots of rows that the filter does not keep are faint.
function paint(surface, drawing, keeps) {
  paintAxes(surface, drawing);
  paintBars(surface, drawing.bars);
  if (drawing.cells) paintCells(surface, drawing.cells);
  for (const stroke of drawing.strokes) paintStroke(surface, stroke);
  const nDots = drawing.dots.reduce((count, dots) => count + dots.xs.length, 0);
  const radius = Math.max(1.5, Math.min(4, (surface.x(1) - surface.x(0)) / nDots / 2));
  for (const dots of drawing.dots) paintDots(surface, dots, radius, keeps);
  if (drawing.callout) paintCallout(surface, drawing.callout);
}
