"use strict";
// Data reaches the page only as text nodes and canvas text, never as markup.
const data = JSON.parse(document.getElementById("data").textContent);
const tip = document.getElementById("tip");

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const tone = (status) => (data.broken.includes(status) ? "broken" : data.statuses.includes(status) ? status : "");
const color = (name) => data.lineColors[name] ?? getComputedStyle(document.body).getPropertyValue(`--${name}`);
const whole = (number) => number.toLocaleString("en");

function brief(number) {
  if (typeof number !== "number" || number === 0) return String(number);
  const size = Math.abs(number);
  if (size < 1e-3 || size >= 1e5) return number.toExponential(2).replace(/\.?0+e/, "e");
  return String(Number(number.toPrecision(Math.abs(size - 1) < 0.01 ? 9 : 4)));
}

// A tensor's label is its name, then any coordinates and slice: `fc.weight [step=3] at index 2`.
const LABEL = /^(.*?)(?: \[((?:run|step|rank|graph)=.*)\])?(?: at index .*)?$/s;

// Whether two labels can mean one tensor. A table need not show the coordinates that a chart has.
function sameTensor(a, b) {
  const [short, long] = a.length < b.length ? [a, b] : [b, a];
  return short !== "" && (short === long || long.startsWith(`${short} [`) || long.startsWith(`${short} at index `));
}

// Beside a point of the window, and always wholly inside it.
function showTip(text, x, y) {
  Object.assign(tip, { hidden: false, textContent: text });
  tip.style.left = "0";
  const { clientWidth, clientHeight } = document.documentElement;
  const top = y + 16 + tip.offsetHeight < clientHeight ? y + 16 : y - 12 - tip.offsetHeight;
  tip.style.top = `${Math.max(4, Math.min(top, clientHeight - tip.offsetHeight - 4))}px`;
  tip.style.left = `${Math.max(4, Math.min(x + 14, clientWidth - tip.offsetWidth - 5))}px`;
}
const hideTip = () => void (tip.hidden = true);

function addCopyButton(parent, title, text) {
  const button = add(parent, "button", { className: "copy", textContent: title });
  button.onclick = () => {
    // navigator.clipboard is absent where a report is served over plain HTTP.
    const field = add(document.body, "textarea", { className: "clipboard", readOnly: true, value: text() });
    field.select();
    button.textContent = document.execCommand("copy") ? "Copied" : "Could not copy";
    field.remove();
    button.focus({ preventScroll: true });
    setTimeout(() => (button.textContent = title), 1500);
  };
}

function makeCopyable(block) {
  const frame = Object.assign(document.createElement("div"), { className: "code" });
  block.replaceWith(frame);
  frame.append(block);
  addCopyButton(frame, "Copy", () => block.textContent);
}
