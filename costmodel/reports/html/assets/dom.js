// Text reaches the page only as text nodes, so no name from a model can become markup.

const byId = (id) => document.getElementById(id);

function filled(element, attributes = {}, ...children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== undefined) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter(Boolean));
  return element;
}

const html = (tag, ...rest) => filled(document.createElement(tag), ...rest);
const svg = (tag, ...rest) => filled(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);
const link = (text, click) => html("button", { class: "link", click }, text);
const classes = (flags) => Object.keys(flags).filter((name) => flags[name]).join(" ");

// What makes an element that is no button work like one.
const pressable = (press) => ({
  tabindex: 0,
  click: press,
  keydown: (event) => event.key === "Enter" && press(event),
});
