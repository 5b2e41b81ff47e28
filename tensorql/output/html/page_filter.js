// The filter is one test for a section's rows, points and figures. Each of those is an item: a label, and any row.
const CONDITION = /^(\w+)(=|==|!=|<>|<=|>=|<|>)(.*)$/;
const ORDERS = { "<": (a, b) => a < b, "<=": (a, b) => a <= b, ">": (a, b) => a > b, ">=": (a, b) => a >= b };
const FILTER_HELP = "Try words, a pattern such as layers.*.bias, or a condition such as layer=12 or rel_l2>0.2.";

// It may begin at any component of a name, so that `layers.3.*` needs no `model.` before it.
function patternRegex(pattern) {
  const wildcard = (part) => (part === "?" ? "." : part.startsWith("{") ? "[^.]+" : ".*");
  const parts = pattern.split(/([*%]+|\?|\{\w+\})/);
  const source = parts.map((part, at) => (at % 2 ? wildcard(part) : part.replace(/\W/g, "\\$&"))).join("");
  return new RegExp(`(?:^|[./:])${source}$`, "i");
}

const asNumber = (value) => (typeof value === "number" ? value : ({ inf: Infinity, "-inf": -Infinity }[value] ?? NaN));

// What is known of an item, by column. A chart knows of tensors and of numbers that the table lacks.
function factsOf({ columns, labels, profiles, layers }) {
  const rowOfLabel = new Map(labels.map((label, row) => [label, row]));
  const hasEveryPoint = profiles.every(({ names }) => names.every((name) => rowOfLabel.has(name)));
  const facts = new Map();
  const know = (title, isNumeric, of, isOfAll = true) => {
    const earlier = facts.get(title)?.of ?? (() => undefined);
    facts.set(title, { isNumeric, isOfAll, of: (item) => earlier(item) ?? of(item) });
  };
  for (const { title, cells, ranks, ranked } of labels.length ? columns : []) {
    know(title.toLowerCase(), Boolean(ranks), ({ label, row = rowOfLabel.get(label) }) => (ranks ? ranked[ranks[row]] : cells[row]), hasEveryPoint);
  }
  for (const { quantity, names, statuses, values } of profiles) {
    const points = new Map(names.map((name, point) => [name, point]));
    know("status", false, ({ label }) => statuses[points.get(label)]);
    know(quantity.toLowerCase(), true, ({ label }) => values[points.get(label)]);
  }
  const nameOf = (label) => label.match(LABEL)[1];
  know("name", false, ({ label }) => nameOf(label));
  if (Object.keys(layers).length) know("layer", true, ({ label }) => (Object.hasOwn(layers, nameOf(label)) ? layers[nameOf(label)] : undefined));
  return facts;
}

// It throws a hint for a condition that cannot be tested.
function conditionTest([, title, operator, wanted], facts) {
  const fact = facts.get(title);
  if (!fact) throw `There is no column ${title}. There are: ${[...facts.keys()].join(", ")}.`;
  const is = (isEqual) => isEqual === operator.startsWith("=");
  if (!fact.isNumeric) {
    if (operator in ORDERS) throw `${title} is text, so it takes only = and !=.`;
    return (item) => is(fact.of(item)?.toLowerCase() === unquoted(wanted));
  }
  const bound = wanted === "" ? NaN : asNumber(/inf$/.test(wanted) ? wanted : Number(wanted));
  if (Number.isNaN(bound)) throw `${title} takes a number, as in ${title}${operator}1e-3.`;
  return (item) => {
    const value = asNumber(fact.of(item));
    // A broken tensor has no number, and no limit may hide it.
    if (Number.isNaN(value)) return !["layer", "step", "rank"].includes(title) && tone(facts.get("status")?.of(item)) === "broken";
    return operator in ORDERS ? ORDERS[operator](value, bound) : is(value === bound || Number(brief(value)) === bound && !Number.isInteger(value));
  };
}

const unquoted = (word) => word.replace(/^(['"])(.+)\1$/, "$2");

function wordTest(word, facts, keyTitle) {
  if (/^\d+$/.test(word)) return (item) => String(facts.get(keyTitle).of(item)).match(/\d+/g)?.some((digits) => +digits === +word);
  const texts = [...facts.values()].filter(({ isNumeric }) => !isNumeric);
  const regex = /[*%?]|\{\w+\}/.test(word) && patternRegex(word);
  return (item) => texts.map(({ of }) => of(item) ?? "").some((text) => text.toLowerCase().includes(word) || (regex && regex.test(text)));
}

// `hint` says what is wrong with a part of the text, which then tests nothing, or what it cannot reach.
function filterOf(text, statuses, facts, keyTitle) {
  const words = text.toLowerCase().replace(/\s*(==|!=|<>|<=|>=|[=<>])\s*/g, "$1").match(/\S+/g) ?? [];
  const tests = statuses.length ? [(item) => statuses.includes(facts.get("status").of(item))] : [];
  let hint = "";
  for (const word of words.filter((word) => word !== "and")) {
    try {
      const condition = word.match(CONDITION);
      tests.push(condition ? conditionTest(condition, facts) : wordTest(unquoted(word), facts, keyTitle));
      if (condition && !facts.get(condition[1]).isOfAll) hint ||= `The report has ${condition[1]} only for the rows of this table, so the other points are dimmed.`;
    } catch (problem) {
      if (typeof problem !== "string") throw problem;
      hint ||= problem;
    }
  }
  return { keeps: (item) => tests.every((test) => test(item)), hint };
}
