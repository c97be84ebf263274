// Fused patterns, ranked by what fusing would save. They are a log of their own, and join no total.

const patternLog = data.patterns && new Log(data.patterns);
const savingsChart = new Chart("savings");
const patternTable = new Table("pattern-table", {
  key: "patterns",
  noun: "pattern",
  pageSize: 10,
  example: "rms_norm 4096",
  details: (pattern) => shapeDetails(patternLog, pattern),
  command: ({signature}) => replayCommand(signature.id, ...data.logFlags),
});

const estimated = (us) => `~${duration(us)}`;
const patternName = ({signature}) => signature.op.replace(/^fused\./, "");
const patternKind = (pattern) => `${patternName(pattern)}, ${pattern.phase}`;

/** The time of one whole step of each run that has any of these patterns. */
function stepsUs(patterns) {
  const runs = distinct(patterns.flatMap(({rows}) => rows.map((row) => patternLog.rows.run[row])));
  return sum(runs, (run) => STEP_US[run]) || 1;
}

const PATTERN_COLUMNS = [
  column("id", ({signature}) => signature.id, {format: shortId}),
  column("pattern", patternName),
  column("phase", (pattern) => pattern.phase),
  column("inputs", ({signature}) => signature.inputs, {kind: "prose"}),
  numberColumn("calls", (pattern) => pattern.calls),
  numberColumn("eager call", (pattern) => ifOnOneCard(pattern, pattern.us / pattern.stepCalls), estimated),
  numberColumn("fused call", (pattern) => ifOnOneCard(pattern, pattern.fusedUs / pattern.stepCalls), estimated),
  numberColumn("total saving", (pattern) => ifOnOneCard(pattern, pattern.savedUs), estimated),
  numberColumn("of the step", (pattern) => pattern.savedUs / stepsUs([pattern]), percent),
  column("models", (pattern) => patternLog.modelsText(pattern), {kind: "name"}),
];

function selectPatterns(filters) {
  const {shapes} = patternLog.select(filters);
  for (const pattern of shapes) {
    pattern.phase = patternLog.rows.phase[pattern.rows[0]];
    pattern.fusedUs = sum(pattern.rows, (row) => patternLog.rows.fusedUs[row]);
    pattern.savedUs = pattern.us - pattern.fusedUs;
  }
  return shapes.sort((a, b) => b.savedUs - a.savedUs);
}

function drawSavings(patterns) {
  const saved = new Map();
  const fused = new Map();
  for (const pattern of patterns) {
    addTo(saved, patternKind(pattern), pattern.savedUs);
    addTo(fused, patternKind(pattern), pattern.fusedUs);
  }
  const kinds = largestFirst(saved).map(([kind]) => kind);
  const eager = (kind) => saved.get(kind) + fused.get(kind);
  const marks = (times) => kinds.map((kind, y) => ({
    x: times.get(kind),
    y,
    lines: [kind, `eager ${estimated(eager(kind))}, fused at least ${estimated(fused.get(kind))}`],
    open() {
      address.change({"patterns.kind": kind, "patterns.search": ""});
      goTo(patternTable.search);
    },
  }));
  const longest = Math.max(...kinds.map(eager)) || 1;
  const unit = 10 ** Math.floor(Math.log10(longest / 3));
  const step = unit * [1, 2, 5, 10].find((multiple) => longest / (unit * multiple) <= (isNarrow() ? 3 : 6));
  const tickvals = Array.from({length: 7}, (_, place) => place * step);
  const xaxis = {title: {text: "estimated time"}, tickvals, ticktext: tickvals.map((us) => (us ? duration(us) : "0"))};
  const parts = [bars(marks(saved), "could be saved", COLOURS[0]), bars(marks(fused), "would remain", GREY)];
  const names = kinds.map((kind) => kind.replace(", forward", "").replace(", backward", " bwd"));
  const share = (kind) => percent(saved.get(kind) / stepsUs(patterns.filter((pattern) => patternKind(pattern) === kind)));
  savingsChart.draw(parts, barLayout(names, kinds.map(share), xaxis));
}

function showPatternChart(patterns) {
  byId("patterns").hidden = !patterns.length;
  if (patterns.length) drawSavings(patterns);
}

function showPatternTable(state, patterns) {
  const kind = state["patterns.kind"];
  const matches = matcher(patternTable.words(state));
  const searched = PATTERN_COLUMNS.slice(1).filter((each) => each.kind !== "number");
  const rows = patterns.filter((pattern) => {
    const {id} = pattern.signature;
    if (!id || !passes(kind, patternKind(pattern))) return false;
    return !state["patterns.search"] || matches(id, [...searched.map((each) => cellText(each, pattern)), patternLog.allModels(pattern)].join(" "));
  });
  const extras = [kind && patternTable.chip(kind, {"patterns.kind": ""})];
  patternTable.show(state, PATTERN_COLUMNS, rows, {rankedBy: "total saving", extras});
}
