// The table of shapes, and the charts of their sizes.

const oneIfAlike = (sizes) => (distinct(sizes).length === 1 ? sizes[0] : sizes.join("x"));
const product = (sizes) => sizes.reduce((a, b) => a * b, 1);

function attentionOptions(sizes) {
  const flags = ["causal", "masked", "dropout", "packed"].filter((name) => sizes[name]);
  return [...flags, ...(sizes.window ? [`window=${sizes.window}`] : [])].join(" ");
}

// For each family that has named sizes: those sizes, by the titles of their columns.
const NAMED_SIZES = new Map(Object.entries({
  gemm: (sizes) => ({
    batch: sizes.batch > 1 ? sizes.batch : null,
    M: sizes.m,
    N: sizes.n,
    K: sizes.k,
    groups: sizes.groups,
    layout: `${sizes.trans_a ? "T" : "N"}${sizes.trans_b ? "T" : "N"}`,
  }),
  sdpa: (sizes) => ({
    batch: sizes.batch,
    heads: sizes.heads,
    kv_heads: sizes.kv_heads,
    q_len: sizes.q_len,
    kv_len: sizes.kv_len,
    head_size: oneIfAlike([sizes.head_dim, sizes.head_dim_v]),
    options: attentionOptions(sizes),
  }),
  conv: (sizes) => ({
    batch: sizes.batch,
    C_in: sizes.in_channels,
    C_out: sizes.out_channels,
    image: sizes.size.join("x"),
    kernel: sizes.kernel.join("x"),
    stride: oneIfAlike(sizes.stride),
    groups: sizes.groups > 1 ? sizes.groups : null,
    options: sizes.transposed ? "transposed" : "",
  }),
}));
const OWN_SIZE = new Map([["gemm", "k"], ["sdpa", "kv_len"], ["conv", "kernel"]]);
const WORD_COLUMNS = ["layout", "options"];

/** A user's cost rule may give other sizes to a call whose family found none. */
const hasFamilySizes = ({family, sizes}) => sizes !== undefined && OWN_SIZE.get(family) in sizes;

function namedSizes(signature) {
  if (!hasFamilySizes(signature)) return signature.sizes ?? {};
  signature.named ??= NAMED_SIZES.get(signature.family)(signature.sizes);
  return signature.named;
}

/** `M=2048 N=768 K=3072 NT`, or for most ops their tensors. */
function sizesText(signature) {
  if (signature.sizesText === undefined) {
    const given = Object.entries(namedSizes(signature)).filter(([, size]) => size || size === 0);
    const words = given.map(([name, size]) => (WORD_COLUMNS.includes(name) ? size : `${name}=${size}`));
    if (!hasFamilySizes(signature)) words.unshift(signature.inputs);
    if (signature.mask) words.push(`(${signature.mask} mask)`);
    signature.sizesText = words.join(" ");
  }
  return signature.sizesText;
}

/** Each size gets a column if all the shapes have the same ones. */
function sizeColumns(shapes) {
  const family = shapes[0]?.signature.family;
  if (!shapes.length || !shapes.every(({signature}) => signature.family === family && hasFamilySizes(signature))) {
    return [column("sizes", ({signature}) => sizesText(signature), {kind: "prose"})];
  }
  const columns = Object.keys(namedSizes(shapes[0].signature)).map((name) => {
    const size = ({signature}) => namedSizes(signature)[name];
    return WORD_COLUMNS.includes(name) ? column(name, size, {kind: "words"}) : numberColumn(name, size, String);
  });
  columns.push(column("mask", ({signature}) => signature.mask, {kind: "words"}));
  return columns.filter((each) => shapes.some((shape) => cellText(each, shape)));
}

const shortId = (id) => id.slice(0, 8);
const shapeTime = (us, shape) => `${shape.isEstimated && us ? "~" : ""}${duration(us)}`;

function shapeColumns(shapes) {
  return [
    column("id", ({signature}) => signature.id, {format: shortId}),
    column("op", ({signature}) => signature.op, {kind: "name"}),
    ...(distinct(shapes.map(({signature}) => signature.family)).length > 1 ? [column("family", ({signature}) => signature.family)] : []),
    ...sizeColumns(shapes),
    column("dtype", ({signature}) => signature.dtype),
    numberColumn("calls", (shape) => shape.calls),
    numberColumn("per call", (shape) => ifOnOneCard(shape, shape.us / shape.stepCalls), shapeTime),
    numberColumn("total", (shape) => ifOnOneCard(shape, shape.us), shapeTime),
    numberColumn("share", (shape) => shape.share, percent),
    column("models", (shape) => log.modelsText(shape), {kind: "name"}),
  ];
}

function runName(run) {
  const sizes = [["batch", run.batch_size], ["length", run.seq_len], ["TP", run.tp]].filter(([, size]) => size);
  const variant = run.run.split("/").filter((part) => /^(compiled|eager|unquantized)/.test(part));
  return [run.model, run.mode, ...sizes.map((pair) => pair.join(" ")), run.precision, ...variant, run.card].filter(Boolean).join(", ");
}

function shapeDetails(source, {signature, rows}) {
  const {calls, phase, caveats} = source.rows;
  const caller = (row) => `${plural(calls[row], "call")}: ${runName(source.runOf(row))} (${phase[row]})`;
  const cost = [[signature.flops, "FLOPs"], [signature.bytes, "bytes"]].filter(([amount]) => amount);
  return [
    ["signature", preformatted(`${signature.op} ${signature.text}`)],
    ["one call", cost.map(([amount, unit]) => `${quantity(amount)} ${unit}`).join(", ")],
    ["first kernels", preformatted(signature.kernels)],
    ["called by", rows.toSorted((a, b) => calls[b] - calls[a]).map(caller).join("\n")],
    ["caveats", caveatsIn(rows.map((row) => caveats[row])).map((name) => `${name}: ${meaningOf(name)}`).join("\n")],
  ];
}

const shapeTable = new Table("shape-table", {
  key: "shapes",
  noun: "shape",
  example: "gemm K=4096, or causal",
  details: (shape) => shapeDetails(log, shape),
  command: ({signature}) => replayCommand(signature.id, ...data.logFlags),
});

const MODELS = distinct(data.runs.map((run) => run.model));
const MOST_SUGGESTIONS = 4;

/** Shows the table, narrowed by `changes` and by nothing that narrowed it before. */
function openShapes(changes) {
  address.change({"shapes.search": "", "shapes.op": "", "shapes.ids": "", "shapes.sort": "", ...changes});
  goTo(byId("shapes").querySelector("h2"));
}

function showShapeTable(state, selection) {
  let words = shapeTable.words(state);
  let shapes = selection.listed;
  const extras = [];

  // A model's whole name means that model, so that the counts are its own.
  const model = MODELS.find((name) => words.includes(name.toLowerCase()) && passes(state.model, name));
  if (model) {
    words = words.filter((word) => word !== model.toLowerCase());
    shapes = log.select({...state, model}).listed;
    extras.push(`Counting only ${model}.`);
  } else if (!state.model) {
    extras.push(...modelSuggestions(words, selection));
  }
  if (state["shapes.op"]) {
    shapes = shapes.filter(({signature}) => signature.op === state["shapes.op"]);
    extras.push(shapeTable.chip(`op: ${state["shapes.op"]}`, {"shapes.op": ""}));
  }
  if (state["shapes.ids"]) {
    const ids = new Set(state["shapes.ids"].split("-"));
    shapes = shapes.filter(({signature}) => ids.has(shortId(signature.id)));
    extras.push(shapeTable.chip("chosen in a chart", {"shapes.ids": ""}));
  }
  if (words.length) {
    const matches = matcher(words);
    shapes = shapes.filter((shape) => {
      const {id, op, family, dtype} = shape.signature;
      return matches(id, `${op} ${family} ${sizesText(shape.signature)} ${dtype} ${log.allModels(shape)}`);
    });
  }
  shapeTable.show(state, shapeColumns(shapes), shapes, {rankedBy: "share", extras});
}

/** Part of a name finds only the rows that show it, so offer the models that it may mean. */
function modelSuggestions(words, selection) {
  const isPartOf = (name) => (word) => word.length >= 4 && name.toLowerCase().includes(word);
  const names = [...selection.modelUs.keys()].filter((name) => words.some(isPartOf(name)));
  return names.slice(0, MOST_SUGGESTIONS).map((model) => {
    const search = words.filter((word) => !isPartOf(model)(word)).join(" ");
    return button(`Count only ${model}`, () => openShapes({model, "shapes.search": search}), "link");
  });
}

const SKINNY = 32;

function gemmKind(sizes) {
  if (sizes.groups) return "grouped";
  if (sizes.batch > 1) return "batched";
  return Math.min(sizes.m, sizes.n) <= SKINNY ? "skinny" : "plain";
}

function convKind(sizes) {
  const widest = Math.max(...sizes.kernel);
  if (sizes.groups > 1) return "grouped";
  return widest === 1 || widest === 3 ? `kernel ${widest}` : "other kernels";
}

const headSize = (sizes) => `head size ${sizes.head_dim}`;
const ATTENTION = {
  family: "sdpa",
  axes: ["key length", "batch × heads"],
  place: (sizes) => [sizes.kv_len, sizes.batch * sizes.heads],
  kind: headSize,
};
const SIZE_CHARTS = [
  {
    chart: new Chart("gemm"),
    family: "gemm",
    axes: ["batch × M × N", "K"],
    place: (sizes) => [sizes.batch * sizes.m * sizes.n, sizes.k],
    kind: gemmKind,
  },
  {
    chart: new Chart("conv"),
    family: "conv",
    axes: ["output channels", "batch × input pixels"],
    place: (sizes) => [sizes.out_channels, sizes.batch * product(sizes.size)],
    kind: convKind,
  },
  {chart: new Chart("prefill"), ...ATTENTION, takes: (sizes) => sizes.q_len !== 1},
  {chart: new Chart("decode"), ...ATTENTION, takes: (sizes) => sizes.q_len === 1},
];

/** A kind keeps its colour under every filter. The commonest kinds get the first colours. */
function kindColours({family, kind}) {
  const counts = new Map();
  for (const signature of log.signatures) {
    if (signature.family === family && hasFamilySizes(signature)) addTo(counts, kind(signature.sizes), 1);
  }
  return new Map(largestFirst(counts).map(([name], place) => [name, COLOURS[place] ?? GREY]));
}

for (const each of SIZE_CHARTS) each.colours = kindColours(each);

function binaryQuantity(number) {
  const step = Math.min(Math.floor(Math.log2(number) / 10), 4);
  return number < 16384 ? String(number) : `${number / 1024 ** step}${["", "Ki", "Mi", "Gi", "Ti"][step]}`;
}

const NEAREST_PIXELS = 11;
const MOST_NAMED = 4;

/** Gathers each point into the first circle that it would overlap. Points come heaviest first. */
function gather(points, xPixels, yPixels) {
  const circles = [];
  for (const {x, y, shape} of points) {
    const [left, top] = [Math.log10(x) * xPixels, Math.log10(y) * yPixels];
    const near = circles.find((circle) => (circle.left - left) ** 2 + (circle.top - top) ** 2 < NEAREST_PIXELS ** 2);
    if (near) near.shapes.push(shape);
    else circles.push({x, y, left, top, shapes: [shape]});
  }
  return circles;
}

function circleLines(shapes) {
  const named = shapes.slice(0, MOST_NAMED).map((shape) => {
    const {op, dtype} = shape.signature;
    return `${percent(shape.share)} ${op.replace(/^aten\./, "")} ${sizesText(shape.signature)} ${dtype}`;
  });
  const others = shapes.slice(MOST_NAMED);
  if (others.length) named.push(`${percent(sum(others, (shape) => shape.share))} in ${plural(others.length, "more shape")}`);
  return named;
}

function drawSizes({chart, family, axes, place, kind, colours, takes = () => true}, shapes) {
  const points = [];
  for (const shape of shapes) {
    const {signature} = shape;
    if (signature.family !== family || !hasFamilySizes(signature) || !takes(signature.sizes)) continue;
    const [x, y] = place(signature.sizes);
    if (x > 0 && y > 0) points.push({x, y, shape});
  }
  if (!points.length) return chart.hide();

  chart.figure.hidden = false;  // so that it has a width
  const xaxis = logAxis(axes[0], points.map(({x}) => x), binaryQuantity, {binary: true});
  const yaxis = logAxis(axes[1], points.map(({y}) => y), binaryQuantity, {binary: true});
  const perDecade = ({range}, pixels) => pixels / (range[1] - range[0]);
  const circles = gather(points, perDecade(xaxis, chart.plot.clientWidth - 90), perDecade(yaxis, PLOT_HEIGHT - 70));
  for (const circle of circles) {
    const ids = () => circle.shapes.map(({signature}) => shortId(signature.id)).join("-");
    circle.share = sum(circle.shapes, (shape) => shape.share);
    circle.kinds = distinct(circle.shapes.map(({signature}) => kind(signature.sizes)));
    circle.lines = circleLines(circle.shapes);
    circle.open = () => openShapes({"shapes.ids": ids()});
  }

  const greatest = Math.max(...circles.map((circle) => circle.share)) || 1;
  const visible = distinct(circles.flatMap((circle) => circle.kinds)).sort(ALPHABET.compare).map((name) => {
    // The heaviest kind fills a circle, and each of the others draws a ring around it.
    const ring = (circle) => circle.kinds.indexOf(name);
    const own = circles.filter((circle) => ring(circle) >= 0).sort((a, b) => ring(a) - ring(b));
    const marker = {
      size: own.map((circle) => 5 + 25 * Math.sqrt(circle.share / greatest) + 3.5 * ring(circle)),
      symbol: own.map((circle) => (ring(circle) ? "circle-open" : "circle")),
      color: colours.get(name),
      opacity: 0.75,
      line: {color: "#fff", width: own.map((circle) => (ring(circle) ? 1.2 : 0))},
    };
    return decoration({x: own.map(({x}) => x), y: own.map(({y}) => y), name, mode: "markers", marker});
  });
  // Over sized markers plotly picks the smallest. Over bare points, it picks the nearest.
  chart.draw([...visible, series(circles, {mode: "none"})], {xaxis, yaxis});
}

const coverageChart = new Chart("coverage");
const COVERAGE_STEPS = 40;

function coverageLine(shapes, family) {
  const own = family ? shapes.filter(({signature}) => signature.family === family) : shapes;
  const total = sum(own, (shape) => shape.share);
  const running = [];
  for (const {signature, share} of own) {
    if (signature.id && share) running.push((running.at(-1) ?? 0) + share / total);
  }
  const steps = Array.from({length: COVERAGE_STEPS + 1}, (_, step) => running.length ** (step / COVERAGE_STEPS));
  const marks = distinct(running.length ? steps.map(Math.round) : []).map((count) => ({
    x: count,
    y: running[count - 1],
    lines: [`${family || "all"}: ${percent(running[count - 1])} of the time is in ${plural(count, "shape")}`],
    open: () => openShapes(family ? {family} : {}),
  }));
  const line = {color: FAMILY_COLOURS.get(family) ?? "#1c2430"};
  return series(marks, {name: family || "all", mode: marks.length > 1 ? "lines" : "markers", line});
}

function drawCoverage(state, shapes) {
  const families = state.family ? [""] : ["", ...NAMED_SIZES.keys()];
  const lines = families.map((family) => coverageLine(shapes, family)).filter(({marks}) => marks.length);
  if (!lines.length) return coverageChart.hide();
  coverageChart.draw(lines, {
    xaxis: logAxis("shapes, the heaviest first", lines[0].trace.x, quantity),
    yaxis: {title: {text: "share of time"}, tickformat: ".0%", range: [0, 1.03]},
  });
}

/** Those with a softmax and batched GEMMs, but no fused call, as attention that is written out has. */
function showUnfused({shapes, runs}) {
  const batched = shapes.filter(({signature}) => /bmm/.test(signature.op)).flatMap(({rows}) => rows);
  const withBatches = new Set(batched.map((row) => log.runOf(row)));
  const unfused = runs.filter(({run, families}) => withBatches.has(run) && families.has("softmax") && !families.has("sdpa"));
  const models = distinct(unfused.map(({run}) => run.model));
  const named = models.slice(0, MOST_NAMED).join(", ") + (models.length > MOST_NAMED ? ` and ${models.length - MOST_NAMED} more` : "");
  byId("unfused").hidden = !models.length;
  byId("unfused").textContent = `Any attention in ${named} runs as bmm and softmax, so it is not in the charts of attention.`;
}

function showShapeCharts(state, selection) {
  showUnfused(state.family === "sdpa" ? log.select({...state, family: ""}) : selection);
  for (const each of SIZE_CHARTS) drawSizes(each, selection.listed);
  byId("size-hint").hidden = SIZE_CHARTS.every(({chart}) => chart.figure.hidden);
  drawCoverage(state, selection.shapes);
}
