// What all charts share: axes, colours, and marks that lead to rows by pointer or by keyboard.

// None of these is green, which means only that a kernel is right and faster.
const COLOURS = ["#2a6fbb", "#e08a1e", "#8657b8", "#c2558f", "#8c6d4f", "#56b4e9", "#34405a", "#d4b400"];
const GREY = "#aab3c0";
const FAMILY_COLOURS = new Map([
  ["gemm", "#2a6fbb"], ["conv", "#e08a1e"], ["sdpa", "#8657b8"], ["pointwise", "#56b4e9"],
  ["copy", "#c2558f"], ["norm", "#d4b400"], ["reduction", "#8c6d4f"], ["softmax", "#34405a"],
  ["foreach", "#f2b5a0"], ["index", "#c7b3e6"], ["rnn", "#a63a2b"], ["triton", "#12808f"],
  ["inductor", "#5fb3bd"], ["collective", "#d4695a"],
]);
const MARGIN = {l: 8, r: 16, t: 8, b: 8};
const PLOT_HEIGHT = 350;
// plotly's symbols, and how a legend draws them.
const SYMBOLS = new Map([["circle", "●"], ["diamond", "◆"], ["square", "■"], ["triangle-up", "▲"], ["cross", "✚"]]);

const isNarrow = () => document.documentElement.clientWidth < 700;

/** plotly reads tags in its labels. */
function plain(...lines) {
  const escaped = (line) => line.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
  return lines.map(escaped).join("<br>");
}

/** plotly never wraps a label, and drops one that is wider than its chart. */
function hoverText(lines) {
  const most = isNarrow() ? 40 : 72;
  const pieces = new RegExp(`\\S.{0,${most - 1}}(?=\\s|$)|\\S{${most}}`, "g");
  return plain(...lines.flatMap((line) => line.match(pieces) ?? []));
}

function logRange(values) {
  const low = Math.log10(values.reduce((a, b) => Math.min(a, b), Infinity));
  const high = Math.log10(values.reduce((a, b) => Math.max(a, b), 0));
  const padding = Math.max((high - low) * 0.07, 0.16);
  return [low - padding, high + padding];
}

/** Ticks fall on powers of two if `binary`, and otherwise on round decimal numbers. */
function logAxis(title, values, format, {binary = false} = {}) {
  const range = logRange(values);
  const span = range[1] - range[0];
  let multiples = [1];
  if (!binary && span < 2.2) multiples = span < 0.8 ? [1, 1.5, 2, 3, 5, 7] : [1, 2, 5];
  const base = binary ? 2 : 10;
  const [first, last] = range.map((end) => Math.floor(end / Math.log10(base)));
  const step = multiples.length > 1 ? 1 : Math.ceil((last - first) / (isNarrow() ? 5 : 8)) || 1;
  const tickvals = [];
  for (let power = Math.floor(first / step) * step; power <= last; power += step) {
    tickvals.push(...multiples.map((multiple) => multiple * base ** power));
  }
  const shown = binary ? tickvals.filter((value) => value >= 1) : tickvals;
  return {title: {text: title}, type: "log", range, tickvals: shown, ticktext: shown.map((value) => format(value))};
}

/** The axis of a bar chart's names, the first at the top. */
function nameAxis(names) {
  const ticktext = names.map((name) => `${plain(shortened(name, isNarrow() ? 18 : 34))} `);
  return {tickvals: names.map((_, place) => place), ticktext, range: [names.length - 0.5, -0.5], showgrid: false};
}

/** The layout of a bar chart that has a figure at the right of each bar. */
function barLayout(names, figures, xaxis) {
  const figure = (text, y) => ({text: plain(text), x: 1, xref: "paper", xanchor: "left", xshift: 4, y, showarrow: false});
  return {
    xaxis: {...xaxis, automargin: false},  // which a low chart has no room for
    yaxis: nameAxis(names),
    annotations: figures.map(figure),
    barmode: "stack",
    height: 64 + 22 * names.length,
    margin: {...MARGIN, b: 48, r: 16 + 7.5 * Math.max(...figures.map((text) => text.length))},
  };
}

/**
 * A mark has `x`, `y`, the `lines` that describe it, and `open()`, which shows its rows.
 * `customdata` would be copied on each redraw, so the marks ride beside the traces instead.
 */
function series(marks, style) {
  const trace = {
    x: marks.map((mark) => mark.x),
    y: marks.map((mark) => mark.y),
    hovertext: marks.map((mark) => hoverText(mark.lines)),
    hoverinfo: "text",
    ...style,
  };
  return {marks, trace};
}

const bars = (marks, name, color) => series(marks, {type: "bar", orientation: "h", name, marker: {color}});
const decoration = (trace) => ({marks: [], trace: {hoverinfo: "skip", ...trace}});

/** plotly's own legend takes its room from the plot, which on a phone leaves almost none. */
function legendItem({name, type, marker, line}) {
  let glyph = SYMBOLS.get(marker?.symbol) ?? "●";
  if (type === "bar") glyph = "■";
  if (marker?.symbol === "circle-open") glyph = "○";
  if (line) glyph = "━";
  const swatch = element("span", {ariaHidden: "true"}, glyph);
  swatch.style.color = (line ?? marker).color;
  return element("li", {}, swatch, name);
}

class Chart {
  constructor(id) {
    this.figure = byId(id);
    this.plot = this.figure.querySelector(".plot");
    this.readout = this.figure.querySelector(".readout");
    this.plot.onkeydown = (event) => this.press(event);
    this.plot.onblur = () => this.readout.replaceChildren();
  }

  hide() {
    this.figure.hidden = true;
  }

  /** `parts` come from `series`, `bars` and `decoration`. */
  draw(parts, {xaxis, yaxis, ...more}) {
    this.figure.hidden = false;
    this.parts = parts;
    this.stops = parts.flatMap(({marks}, curveNumber) => marks.map((_, pointNumber) => ({curveNumber, pointNumber})));
    this.stop = -1;
    const axis = {automargin: true, fixedrange: true, gridcolor: "#e9edf2", zeroline: false};
    const layout = {
      width: this.plot.clientWidth,
      height: PLOT_HEIGHT,
      margin: MARGIN,
      font: {family: "system-ui, sans-serif", size: 12, color: "#1c2430"},
      showlegend: false,
      hovermode: "closest",
      hoverlabel: {align: "left", bgcolor: "#fff", bordercolor: GREY, font: {color: "#1c2430", size: 12}},
      dragmode: false,  // so that a swipe scrolls the page
      xaxis: {...axis, ...xaxis},
      yaxis: {...axis, ...yaxis},
      ...more,
    };
    const named = parts.filter(({trace}) => trace.name);
    this.figure.querySelector(".legend").replaceChildren(...named.map(({trace}) => legendItem(trace)));
    const isFirst = !this.plot.data;
    Plotly.react(this.plot, parts.map(({trace}) => trace), layout, {displayModeBar: false});
    if (isFirst) this.plot.on("plotly_click", ({points}) => this.markAt(points[0])?.open());
  }

  markAt({curveNumber, pointNumber}) {
    return this.parts[curveNumber].marks[pointNumber];
  }

  press(event) {
    const step = {ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1}[event.key];
    if (event.key === "Enter" && this.stop >= 0) this.markAt(this.stops[this.stop]).open();
    if (!step) return;
    event.preventDefault();
    this.stop = Math.min(Math.max(this.stop + step, 0), this.stops.length - 1);
    Plotly.Fx.hover(this.plot, [this.stops[this.stop]]);
    this.readout.textContent = this.markAt(this.stops[this.stop]).lines.join("\n");
  }
}
