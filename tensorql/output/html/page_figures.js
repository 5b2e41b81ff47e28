// A figure is the histogram or the heatmap of one tensor.
function addHistogram(parent, { name, edges, counts, drawing }) {
  addChart(parent, `Histogram of ${name}`, drawing, {
    all: [...counts.keys()],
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
    all: [...errors.keys()],
    first: shades.indexOf(shades.includes(null) ? null : 1),
    place: (cell) => [((cell % across) + 0.5) / across, 1 - (Math.floor(cell / across) + 0.5) / cells.length],
    describe: (cell) => `[${span(rows, Math.floor(cell / across))}, ${span(columns, cell % across)}]: ${brief(errors[cell])}`,
    vertical: (cell, step) => (cell + step * across in errors ? cell + step * across : cell),
  });
}

function addFigure(grid, figure) {
  const card = add(grid, "figure");
  const caption = add(card, "figcaption");
  add(caption, "code", { textContent: figure.name });
  caption.append(figure.caption);
  if (figure.cells?.[0]?.length) addHeatmap(card, figure);
  if (figure.counts?.some(Boolean)) addHistogram(card, figure);
  return card;
}

// The first other section that draws the same values of this tensor.
function lenderOf(section, label) {
  const lenders = section.lenders.filter(([name]) => sameTensor(name, label)).map(([, number]) => data.sections[number]);
  const isAlike = (other) => other !== section && (other.comparison === section.comparison || lenders.includes(other));
  return data.sections.find((other) => isAlike(other) && other.figures.some(({ name }) => sameTensor(name, label)));
}

// Its `show` returns how many figures there are.
function addFigures(parent, section) {
  const heading = add(parent, "h3");
  const grid = add(parent, "div", { className: "figures" });
  const cards = new Map(section.figures.map((figure) => [figure, addFigure(grid, figure)]));
  return (keeps, label) => {
    const isWanted = ({ name }) => (label === null ? keeps({ label: name }) : sameTensor(name, label));
    const lender = label !== null && !section.figures.some(isWanted) && lenderOf(section, label);
    const shown = (lender || section).figures.filter(isWanted);
    for (const figure of shown) if (!cards.has(figure)) cards.set(figure, addFigure(grid, figure));
    for (const [figure, card] of cards) card.hidden = !shown.includes(figure);
    const source = lender ? `, as drawn for “${document.querySelector(`#section-${data.sections.indexOf(lender)} h2`).textContent}”` : "";
    heading.textContent = label === null ? section.figuresTitle : `Its figures${source}`;
    heading.hidden = !shown.length || !heading.textContent;
    return shown.length;
  };
}
