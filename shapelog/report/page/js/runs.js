// The selected runs: first what is missing from them, then what they hold and what was stood in for.

const GAP_KINDS = ["failed", "has gaps", "skipped"];
const GAP_TONES = {"failed": "bad", "has gaps": "slow"};

const FITS = new Map([[true, "fits"], [false, "does not fit"]]);

const MODEL_COLUMNS = [
  column("model", ({run}) => run.model, {kind: "name"}),
  column("suite", ({run}) => run.suite),
  column("mode", ({run}) => run.mode),
];
const SIZE_COLUMNS = [
  numberColumn("batch", ({run}) => run.batch_size, String),
  numberColumn("length", ({run}) => run.seq_len, String),
  numberColumn("TP", ({run}) => run.tp, String),
];
const GAP_COLUMNS = [
  ...MODEL_COLUMNS,
  column("status", (gap) => gap.kind, {tone: (gap) => GAP_TONES[gap.kind]}),
  column("reason", (gap) => gap.reason, {kind: "prose"}),
];
const RUN_COLUMNS = [
  ...MODEL_COLUMNS,
  ...SIZE_COLUMNS,
  column("precision", ({run}) => run.precision),
  column("execution", ({run}) => run.execution),
  column("device", ({run}) => run.card ?? run.gpu ?? run.device),
  numberColumn("calls", (totals) => totals.calls),
  numberColumn("time", (totals) => totals.us, shapeTime),
  numberColumn("peak GiB", ({run}) => run.gpu_peak_bytes, (bytes) => (bytes / 2 ** 30).toFixed(1)),
  column("memory", ({run}) => FITS.get(run.fits), {tone: ({run}) => (run.fits === false ? "bad" : "")}),
  column("caveats", (totals) => totals.caveats.join(", "), {kind: "name"}),
];
const FALLBACK_COLUMNS = [
  ...MODEL_COLUMNS,
  column("asked for", ({run}) => run.dtype),
  column("ran in", ({run}) => run.precision),
  column("why", ({run}) => run.notes.join("; ") || "The log does not say.", {kind: "prose"}),
];

function openRun({run}) {
  address.change({run, frame: ""});
  goTo(byId("one-run").querySelector("h2"));
}

function runDetails({run, caveats = []}) {
  return [
    ["run", preformatted(run.run)],
    ["see", run.status === "ok" && button("Show only this run", () => openRun(run), "link")],
    ["notes", run.notes.join("\n")],
    ...caveats.map((name) => [name, meaningOf(name)]),
    ["it printed", preformatted(run.output)],
  ];
}

const gapTable = new Table("gap-table", {key: "gaps", noun: "run", pageSize: 8, details: runDetails});
const runTable = new Table("run-table", {key: "runs", noun: "run", pageSize: 10, details: runDetails, example: "does not fit, or routing"});
const fallbackTable = new Table("fallback-table", {key: "fallbacks", noun: "run", pageSize: 5});

/** A run that failed or was skipped may have no calls, so only the filters on runs can judge it. */
function selectGaps(filters, runs) {
  const unfinished = data.runs.filter((run) => run.status !== "ok" && runPasses(run, filters));
  const gaps = unfinished.map((run) => ({run, kind: run.status, reason: run.reason}));
  for (const {run, caveats} of runs.filter(({run}) => run.status === "ok")) {
    const reasons = caveats.filter((name) => data.lossyCaveats.includes(name)).map(meaningOf);
    if (run.only_ops) reasons.push(`Only these ops were recorded: ${run.only_ops}.`);
    if (reasons.length) gaps.push({run, caveats, kind: "has gaps", reason: reasons.join(" ")});
  }
  return gaps.sort((a, b) => GAP_KINDS.indexOf(a.kind) - GAP_KINDS.indexOf(b.kind));
}

function showRunWarnings(runs, gaps) {
  const simulated = runs.filter(({run}) => run.execution === "simulated").length;
  const counted = (kind, one, several) => {
    const count = gaps.filter((gap) => gap.kind === kind).length;
    return count && `${plural(count, "run")} ${count === 1 ? one : several}.`;
  };
  const sentences = [
    simulated && `${whole(simulated)} of ${plural(runs.length, "run")} ${simulated === 1 ? "was" : "were"} simulated, so no kernel ran.`,
    counted("failed", "failed", "failed"),
    counted("has gaps", "has gaps", "have gaps"),
    counted("skipped", "was skipped", "were skipped"),
  ].filter(Boolean);
  const link = gaps.length > 0 && button("See the failures and gaps", () => goTo(byId("runs").querySelector("h2")), "link");
  byId("run-warnings").replaceChildren(sentences.length ? warning(`${sentences.join(" ")} `, link) : "");
}

function showCaveats(runs) {
  const counts = new Map();
  for (const name of runs.flatMap(({caveats}) => caveats)) addTo(counts, name, 1);
  const pairs = largestFirst(counts).map(([name, count]) => [name, `${meaningOf(name)} (${plural(count, "run")})`]);
  byId("caveats").querySelector("dl").replaceChildren(...definitions(pairs));
  byId("caveats").hidden = !pairs.length;
}

function showRuns(state, selection) {
  const runs = selection.runs.toSorted((a, b) => b.us - a.us);
  const gaps = selectGaps(state, runs);
  // A run that asked for fp32 keeps the model's own precision, which is no fallback.
  const fallbacks = runs.filter(({run}) => run.dtype && run.dtype !== "fp32" && /^(amp|bf16|fp(16|32|64))$/.test(run.precision) && run.dtype !== run.precision);
  const filled = (columns, rows) => columns.filter((each) => rows.some((row) => cellText(each, row)));
  gapTable.show(state, filled(GAP_COLUMNS, gaps), gaps);
  const matches = matcher(runTable.words(state));
  const searched = RUN_COLUMNS.filter((each) => each.kind !== "number");
  const found = runs.filter((totals) => matches("", searched.map((each) => cellText(each, totals)).join(" ")));
  runTable.show(state, filled(RUN_COLUMNS, runs), found, {rankedBy: "time"});
  fallbackTable.show(state, filled(FALLBACK_COLUMNS, fallbacks), fallbacks);
  for (const [id, rows] of Object.entries({gaps, logged: runs, fallbacks})) byId(id).hidden = !rows.length;
  byId("runs").hidden = !gaps.length && !runs.length;
  showRunWarnings(runs, gaps);
  showCaveats(runs);
}
