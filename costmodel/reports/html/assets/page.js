const data = JSON.parse(byId("data").textContent);

if (data.graph) costGraph(data.graph);
if (data.tables.length) tableTabs(data.tables);
if (data.chooser) chooser(data.chooser);
document.querySelectorAll(".chart").forEach((element, index) => drawChart(element, data.charts[index]));

document.querySelectorAll(".problems tbody tr").forEach((row, index) => {
  if (data.problems[index]) filled(row, { class: "opens", ...pressable(() => selection.set(data.problems[index], "problem")) });
});
byId("clear").onclick = () => selection.clear();
document.addEventListener("keydown", (event) => event.key === "Escape" && selection.clear());

const systemIsDark = matchMedia("(prefers-color-scheme: dark)");
const redraw = () => figures.forEach((_, element) => plot(element));
systemIsDark.onchange = redraw;
byId("theme").onclick = () => {
  const { style } = document.documentElement;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : systemIsDark.matches;
  style.colorScheme = isDark ? "light" : "dark";
  redraw();
};
