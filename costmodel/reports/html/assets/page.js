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

// Tabs of tables that sort and search. Only one page of rows is in the document at a time.

const PAGE_ROWS = 25;

function tableTabs(tables, reveal) {
  const collator = new Intl.Collator(undefined, { numeric: true });
  let table, texts, sorting, order, start;

  function show(next) {
    table = next;
    texts = table.rows.map((row) => row.join("\t").toLowerCase());
    sorting = null;
    byId("tabs").replaceChildren(
      ...tables.map((tab) => html("button", { role: "tab", "aria-selected": tab === table, click: () => show(tab) }, tab.title)),
    );
    arrange();
  }

  function sortBy(column) {
    sorting = { column, descending: sorting?.column === column ? !sorting.descending : table.keys[column] !== null };
    arrange();
    byId("table").tHead.rows[0].cells[column].focus();
  }

  // Unknown values go last, whichever way the column is sorted.
  function compare(a, b) {
    const { column, descending } = sorting;
    const keys = table.keys[column];
    if (keys && (keys[a] === null || keys[b] === null)) return (keys[a] === null) - (keys[b] === null);
    const difference = keys ? keys[a] - keys[b] : collator.compare(table.rows[a][column], table.rows[b][column]);
    return descending ? -difference : difference;
  }

  function arrange() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    order = [...texts.keys()].filter((row) => words.every((word) => texts[row].includes(word)));
    if (sorting) order.sort(compare);
    byId("table").tHead.replaceChildren(html("tr", {}, table.headings.map(drawHeading)));
    turnTo(0);
  }

  function drawHeading(heading, column) {
    const direction = sorting?.descending ? "descending" : "ascending";
    const state = { "aria-sort": sorting?.column === column ? direction : undefined };
    return html("th", { class: classes({ number: table.keys[column] }), ...state, ...pressable(() => sortBy(column)) }, heading);
  }

  function drawRow(row) {
    const cells = table.rows[row].map((text, column) =>
      html("td", table.keys[column] ? { class: "number" } : { title: text }, text),
    );
    return html("tr", table.nodes ? { class: "opens", ...pressable(() => reveal(table.nodes[row])) } : {}, cells);
  }

  function turnTo(first) {
    start = first;
    const rows = order.slice(start, start + PAGE_ROWS);
    byId("table").tBodies[0].replaceChildren(...rows.map(drawRow));
    byId("range").textContent = rows.length ? `${start + 1} to ${start + rows.length} of ${order.length}` : "No rows";
    byId("previous").disabled = start === 0;
    byId("next").disabled = start + PAGE_ROWS >= order.length;
  }

  byId("search").oninput = arrange;
  byId("previous").onclick = () => turnTo(start - PAGE_ROWS);
  byId("next").onclick = () => turnTo(start + PAGE_ROWS);
  show(tables.find((tab) => tab.nodes) ?? tables[0]);
}

const data = JSON.parse(byId("data").textContent);

if (data.tables.length) tableTabs(data.tables, data.graph && costGraph(data.graph));

// The buttons are named, because plotly.js also has one that uploads the chart.
const config = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
document.querySelectorAll(".chart").forEach((chart, index) => Plotly.newPlot(chart, { ...data.charts[index], config }));
