// Draws charts in the theme's colours, and ties their marks to the selection.

// The buttons are named, because plotly.js also has one that uploads the chart.
const CHART_CONFIG = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]] };
const [LEGEND_ROW, LEGEND_KEY, LETTER, AXIS] = [20, 44, 7, 110];
const figures = new Map();

function themeColour(variable) {
  const probe = document.body.appendChild(html("i", { style: `color: ${variable}` }));
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

function themed(value, isColour = false) {
  if (typeof value === "string") return isColour && value.startsWith("var(") ? themeColour(value) : value;
  if (Array.isArray(value)) return value.map((item) => themed(item, isColour));
  if (value === null || typeof value !== "object") return value;
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, key === "picks" ? item : themed(item, key.includes("color"))]));
}

// Once a legend wraps, plotly.js makes every entry as wide as the widest.
function legendRows(traces, chartWidth) {
  const widths = traces.filter((trace) => trace.name).map((trace) => LEGEND_KEY + LETTER * trace.name.length);
  const room = chartWidth - AXIS;
  if (widths.reduce((a, b) => a + b, 0) <= room) return 1;
  return Math.ceil(widths.length / Math.max(Math.floor(room / Math.max(...widths)), 1));
}

function plot(element, figure = figures.get(element)) {
  figures.set(element, figure);
  const { data, layout } = themed(figure);
  // A finger must scroll the page. The chart's buttons still zoom.
  if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false;
  // A legend of several rows must not take them from the chart.
  layout.height += LEGEND_ROW * (layout.showlegend ? legendRows(data, element.clientWidth) - 1 : 0);
  layout.legend.maxheight = 0.8;
  element.style.height = `${layout.height}px`;
  return Plotly.react(element, data, layout, CHART_CONFIG);
}

// Dims the marks that hold none of the selected nodes, unless that is all of them.
function markSelection(element) {
  const { data } = figures.get(element);
  const marks = data.map((trace) => trace.picks?.flatMap(([, nodes], mark) => (selection.meets(nodes) ? [mark] : [])));
  const holdsAny = marks.some((found) => found?.length);
  const shown = marks.map((found) => (holdsAny && found) || null);
  if (holdsAny || data.some((trace) => trace.selectedpoints)) {
    data.forEach((trace, index) => (trace.selectedpoints = shown[index]));
    Plotly.restyle(element, { selectedpoints: shown });
  }
  return holdsAny;
}

// A short stretch of the timeline would be lost in the whole.
function zoomToSelection(element) {
  const { data, layout } = figures.get(element);
  const times = data.flatMap((trace) => trace.selectedpoints.flatMap((bar) => [trace.base[bar], trace.base[bar] + trace.x[bar]]));
  const [first, last] = [Math.min, Math.max].map((pick) => times.reduce((a, b) => pick(a, b)));
  const [start, end] = layout.xaxis.range;
  const margin = Math.max(4 * (last - first), (end - start) / 200);
  Plotly.relayout(element, { "xaxis.range": [Math.max(first - margin, start), Math.min(last + margin, end)] });
}

function drawChart(element, figure) {
  plot(element, figure);
  const [first] = figure.data;
  if (!first?.picks) return;
  element.on("plotly_click", ({ points: [point] }) => {
    const pick = figure.data[point.curveNumber].picks?.[point.pointNumber];
    if (pick) selection.set(pick, "chart");
  });
  if (first.type === "icicle") return;
  const section = element.closest("section");
  const view = { title: section.querySelector("h2").textContent, section };
  // Only the timeline gets a button: the other charts stand right beside it.
  selection.views.push(
    first.base
      ? { ...view, show: () => markSelection(element), focus: () => zoomToSelection(element) }
      : { show: () => markSelection(element) && false },
  );
}
