// A sweep's cheapest point, at the prices and within the limits that the reader types.

const MOST_LISTED = 5;

function chooser({ points, devices, filters, layout }) {
  const field = (label, control) => html("label", {}, html("span", {}, label), control);
  const numberField = (name, value, placeholder) => html("input", { type: "number", min: 0, step: "any", name, value: value ?? undefined, placeholder });
  const typed = (input, otherwise) => (input.value !== "" && input.validity.valid ? input.valueAsNumber : otherwise);
  const figure = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });

  const limits = [numberField("latency", null, "any"), numberField("memory", null, "any")];
  const prices = devices.map(({ price }) => numberField("price", price, "none"));
  const choices = filters.map(({ values, first }) =>
    html("select", {}, html("option", { value: -1 }, "any"), values.map((text, value) => html("option", { value, selected: value === first ? "" : undefined }, text))),
  );
  byId("limits").append(
    field("Latency at most (ms)", limits[0]),
    field("Memory at most (GiB)", limits[1]),
    ...filters.map(({ name }, index) => field(name, choices[index])),
  );
  byId("prices").append(...devices.map(({ name }, index) => field(`${name}, an hour`, prices[index])));

  function update() {
    const [limitS, limitBytes] = [typed(limits[0], Infinity) / 1e3, typed(limits[1], Infinity) * 2 ** 30];
    const hourly = prices.map((input) => typed(input, null));
    const priced = hourly.some((price) => price !== null);
    const asked = points.filter((point) => choices.every(({ value }, index) => value < 0 || point.settings[index] === Number(value)));
    const shown = asked
      .filter((point) => !priced || hourly[point.device] !== null)
      .map((point) => ({
        ...point,
        y: priced ? (hourly[point.device] / 3600 / point.throughput) * 1e6 : point.throughput,
        passes: point.contends && point.latency <= limitS && point.memory <= limitBytes,
      }));
    const ranked = shown.filter((point) => point.passes).sort((a, b) => (priced ? a.y - b.y : b.y - a.y) || a.latency - b.latency);
    describe(ranked, shown.length, asked.length - shown.length, priced);
    draw(shown, ranked[0], limitS, priced);
  }

  function describe(ranked, count, unpriced, priced) {
    const aim = priced ? "The cheapest" : "The highest throughput";
    const verdict = ranked.length ? `${aim} of the ${ranked.length} that fit and meet the limits:` : `None of the ${count} points fits and meets the limits.`;
    const row = (point) =>
      html("li", {}, html("strong", {}, point.name), html("div", {}, `${priced ? `${figure(point.y)} a million, ` : ""}${point.figures}`));
    byId("choice").replaceChildren(
      html("p", {}, verdict),
      html("ol", {}, ranked.slice(0, MOST_LISTED).map(row)),
      html("p", { class: "caption" }, priced ? unpriced > 0 && `Left out for lack of a price: ${unpriced}.` : "Type a price to rank by cost."),
    );
  }

  function draw(shown, best, limitS, priced) {
    const marks = (own, more) => ({ type: "scatter", mode: "markers", x: own.map((point) => point.latency), y: own.map((point) => point.y), ...more });
    const data = devices.map(({ legend, colour }, device) => {
      const own = shown.filter((point) => point.device === device);
      return marks(own, {
        name: legend,
        marker: { color: colour, size: 9, symbol: own.map((point) => point.symbol), opacity: own.map((point) => (point.passes ? 1 : 0.3)) },
        hoverinfo: "text",
        hovertext: own.map((point) => point.hover + (priced ? `<br>${figure(point.y)} a million` : "")),
      });
    });
    const ring = { symbol: "circle-open", size: 20, color: "var(--ink)", line: { width: 2 } };
    data.push(marks(best ? [best] : [], { marker: ring, showlegend: false, hoverinfo: "skip" }));
    const limit = { type: "line", x0: limitS, x1: limitS, y0: 0, y1: 1, yref: "paper", line: { color: "var(--ink)", width: 1, dash: "dash" } };
    const yaxis = { ...layout.yaxis, title: { text: priced ? "cost a million" : "throughput a second" }, tickformat: priced ? ",~g" : "~s" };
    const ticked = (axis, values) => ({ ...axis, tickvals: roundValues(values) });
    plot(byId("trade"), {
      data,
      layout: {
        ...layout,
        xaxis: ticked(layout.xaxis, shown.map((point) => point.latency)),
        yaxis: ticked(yaxis, shown.map((point) => point.y)),
        shapes: limitS > 0 && limitS < Infinity ? [limit] : [],
      },
    });
  }

  byId("chooser").oninput = update;
  update();
}

// Ticks for a log axis. Plotly's own leave the unit off all but the powers of ten.
function roundValues(values) {
  const powers = values.filter((value) => value > 0).map(Math.log10).sort((a, b) => a - b);
  const [low, high] = [powers[0], powers.at(-1)];
  const steps = high - low > 2.5 ? [1] : high - low > 0.7 ? [1, 2, 5] : [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8];
  const ticks = [];
  for (let power = Math.floor(low) - 1; power <= high + 1; power++) ticks.push(...steps.map((step) => step * 10 ** power));
  return ticks;
}
