// A replay's results: each implementation's outcomes, each shape's, and their charts.

// The worst first. `ok` ran rightly but has no verdict, as with --check-only or on a baseline.
const OUTCOMES = ["wrong", "failed", "skipped", "slower", "unclear", "same", "faster", "ok"];
const TONES = {wrong: "bad", failed: "bad", slower: "slow", faster: "good"};
const VERDICT_COLOURS = {slower: "#d06a00", unclear: "#9a7bc4", same: "#7f8896", faster: "#2e9e6b"};
const MOST_POINTS = 4000;  // in one chart, beyond which a browser drags

const keyOf = ({id, mask}) => `${id} ${mask ?? ""}`;
const isTroubled = (result) => result.outcome === "wrong" || result.outcome === "failed";

/** Gives each result its outcome, its baseline's result, and its signature in the logs. */
function linkedResults(rows) {
  const ids = new Set(rows.map(({id}) => id));
  const logged = [...log.signatures, ...(patternLog?.signatures ?? [])].filter(({id}) => ids.has(id));
  // An older results file does not name masks, so a bare id finds its signature too.
  const signatures = new Map([...logged.map((s) => [keyOf({id: s.id}), s]), ...logged.map((s) => [keyOf(s), s])]);
  const baselines = new Map(rows.filter(({position}) => !position).map((result) => [keyOf(result), result]));
  for (const result of rows) {
    result.outcome = result.status === "ok" ? (result.verdict ?? "ok") : result.status;
    result.baseline = baselines.get(keyOf(result));
    result.logged = signatures.get(keyOf(result));
    result.sizes = result.shape.replace(new RegExp(` ${result.dtype}$`), "");
    if (result.logged && hasFamilySizes(result.logged)) result.sizes = sizesText(result.logged);
    else if (result.mask) result.sizes += ` (${result.mask} mask)`;
  }
  return rows;
}

const allResults = linkedResults(data.results?.rows ?? []);
const IMPLEMENTATIONS = [...new Map(allResults.map(({position, impl}) => [position, impl]))].sort(([a], [b]) => a - b);
const isComparison = IMPLEMENTATIONS.length > 1;

/** One implementation may be named twice, to be compared with itself. */
function implName(position) {
  const [, impl] = IMPLEMENTATIONS.find(([own]) => own === position) ?? [position, "unknown"];
  const isRepeated = IMPLEMENTATIONS.some(([other, name]) => other < position && name === impl);
  return isRepeated ? `${impl} (${position + 1})` : impl;
}

const needsLogs = (filters) => Boolean(filters.run || filters.suite || filters.mode || filters.phase);

/** A result's calls under the filters, or null. A results file counts them only by model. */
function selectedCalls(result, filters) {
  if (!passes(filters.family, result.family) || !passes(filters.dtype, result.dtype)) return null;
  if (!needsLogs(filters)) {
    if (!filters.model) return result.count;
    return result.model_counts[result.models.indexOf(filters.model)] ?? null;
  }
  const source = result.family === "fused" ? patternLog : log;
  const rows = (result.logged?.rows ?? []).filter((row) => {
    const run = source.runOf(row);
    return runPasses(run, filters) && passes(filters.phase, source.rows.phase[row]) && result.models.includes(run.model);
  });
  return rows.length ? sum(rows, (row) => source.rows.calls[row]) : null;
}

/** Wrong and failed calls come first. Then all rank by the baseline's time in all their calls. */
function selectResults(filters) {
  const counted = allResults.map((result) => ({...result, calls: selectedCalls(result, filters)}));
  const severity = (result) => (isTroubled(result) ? OUTCOMES.indexOf(result.outcome) : 2);
  const weight = (result) => result.calls * (result.baseline?.median_us ?? 0);
  const results = counted.filter(({calls}) => calls !== null);
  return results.sort((a, b) => severity(a) - severity(b) || weight(b) - weight(a));
}

function settingText(results) {
  if (!allResults.length) return "The results file holds no results.";
  const {device_name: device, threads, torch} = data.results.environment;
  const named = results.length ? results : allResults;
  const dtypes = distinct(named.map(({dtype}) => dtype)).sort().join(", ");
  const how = [
    threads && plural(threads, "thread"),
    ...distinct(named.map(({timer}) => timer)),
    torch && `torch ${torch}`,
  ].filter(Boolean);
  const subject = isComparison ? `The baseline is ${implName(0)}. The calls ran` : `${implName(0)} ran`;
  const place = device ?? "a device that the file does not name";
  return `${subject} in ${dtypes} on ${place}${how.length ? ` (${how.join("; ")})` : ""}.`;
}

function resultWarnings(results) {
  const count = (rows, test) => rows.filter(test).length;
  // A file that another tool saved has no environment. Only a GPU's timers give a launch time.
  const {device} = data.results.environment;
  const ranOnCpu = device ? device === "cpu" : allResults.some((result) => result.median_us && result.launch_us === null);
  const hidden = count(allResults, isTroubled) - count(results, isTroubled);
  const unlogged = distinct(allResults.filter((result) => !result.logged).map(keyOf)).length;
  const unsteady = count(results, (result) => result.drift || result.throttle_reasons.length);
  return [
    data.results.stopped && `The replay ${data.results.stopped}. The rest count as skipped.`,
    ranOnCpu && allResults.some((result) => result.median_us) && "These are CPU times, and do not predict a GPU's.",
    hidden && `The filters hide ${plural(hidden, "wrong or failed result")}.`,
    unlogged && `This page's logs lack ${plural(unlogged, "replayed shape")}, which a filter on suite, mode or phase leaves out. `
      + "Give the report the same --logs as the replay.",
    unsteady && `The device drifted or throttled during ${plural(unsteady, "timing")}.`,
  ].filter(Boolean);
}

/** One implementation's results. A forward pass loses the calls that a backward one's time includes. */
function countedOnce(own) {
  const included = new Map();
  for (const {with_forward: withForward, training_id: pair, calls} of own) {
    if (withForward && pair) included.set(pair, (included.get(pair) ?? 0) + calls);
  }
  return own.map((result) => {
    const spare = included.get(result.training_id);
    if (!spare || result.with_forward || result.op.includes("backward")) return result;
    const taken = Math.min(spare, result.calls);
    included.set(result.training_id, spare - taken);
    return {...result, calls: result.calls - taken};
  });
}

/** Weighted by calls, and from the paired ratios, as `shapelog replay` works it out. */
function overallSpeedup(compared) {
  const before = sum(compared, (result) => result.calls * result.baseline.median_us);
  return before / sum(compared, (result) => (result.calls * result.baseline.median_us) / result.speedup);
}

const isCompared = (result) => result.speedup > 0 && result.baseline?.median_us > 0;

function overallLine(position, own, counts) {
  const line = (figure, tone, words) => element("p", {className: "overall"}, element("strong", {className: tone}, figure), words);
  if (!position) {
    const timed = own.filter((result) => result.median_us);
    if (!timed.length) return line("", "", "No shape was timed.");
    const total = duration(sum(countedOnce(timed), (result) => result.calls * result.median_us));
    const shapes = timed.length < own.length ? `only ${whole(timed.length)} of ${plural(own.length, "shape")}` : plural(timed.length, "timed shape");
    return line(total, "", ` in all the calls of ${shapes}`);
  }
  const compared = own.filter((result) => isCompared(result) && result.calls);
  if (!compared.length) return line("", "", "There is no speed-up, because no shape was timed on both sides.");
  const speedup = overallSpeedup(countedOnce(compared));
  let tone = "";
  if (speedup < 1 && counts.slower) tone = "slow";
  if (speedup > 1 && counts.faster && !(counts.wrong || counts.failed || counts.slower)) tone = "good";
  const pairs = new Set(compared.filter((result) => result.with_forward).map((result) => result.training_id));
  const isInPair = (result) => result.status === "ok" && result.training_id && pairs.has(result.training_id);
  const covered = own.filter((result) => (isCompared(result) && result.calls) || isInPair(result));
  const share = percent(sum(covered, ({calls}) => calls) / sum(own, ({calls}) => calls));
  let scope = plural(own.length, "shape");
  if (covered.length < own.length) scope = `only ${whole(covered.length)} of ${scope} (${share} of calls)`;
  return line(ratio(speedup), tone, ` overall speed-up, on ${scope}`);
}

function openResults(changes) {
  const cleared = {"results.search": "", "results.impl": "", "results.outcome": "", "results.id": ""};
  address.change({...cleared, ...changes});
  goTo(byId("result-table").previousElementSibling);
}

function implementationCard(position, own) {
  const counts = Object.fromEntries(OUTCOMES.map((name) => [name, own.filter(({outcome}) => outcome === name).length]));
  const verdicts = position === 0 ? ["ok"] : ["slower", "same", "faster"];
  const isShown = (name) => counts[name] || ["wrong", "failed", "skipped", ...verdicts].includes(name);
  const buttons = OUTCOMES.filter(isShown).map((name) => {
    const open = () => openResults({"results.impl": String(position), "results.outcome": name});
    const count = element("b", {}, counts[name]);
    const className = counts[name] ? (TONES[name] ?? "") : "";
    return element("button", {type: "button", className, disabled: !counts[name], onclick: open}, count, ` ${name}`);
  });
  const troubles = ["wrong", "failed"].filter((name) => counts[name]).map((name) => `${name} on ${whole(counts[name])}`);
  const partly = own.filter((result) => result.status === "ok" && result.checked === "partial").length;
  return element(
    "article",
    {className: troubles.length ? "card troubled" : "card"},
    element("h3", {}, implName(position), isComparison && !position && element("span", {className: "hint"}, " (baseline)")),
    troubles.length > 0 && element("p", {className: "bad"}, `It ${counts.wrong ? "was " : ""}${troubles.join(" and ")} of ${plural(own.length, "shape")}.`),
    overallLine(position, own, counts),
    element("div", {className: "counts"}, ...buttons),
    partly > 0 && element("p", {className: "hint"}, `${plural(partly, "shape")} could be checked only in part.`),
  );
}

function remark(result) {
  return [
    result.reason,
    result.with_forward && "forward and backward together",
    result.status === "ok" && result.checked === "partial" && `partly checked: ${result.check_note}`,
    result.overhead_bound && "mostly call overhead",
    result.drift && "drifted while it was timed",
    result.throttle_reasons.length && `throttled: ${result.throttle_reasons.join(", ")}`,
  ].filter(Boolean).join("; ");
}

const interval = (result) => `${ratio(result.speedup_low ?? result.speedup)} to ${ratio(result.speedup_high ?? result.speedup)}`;
const toneOf = (result) => TONES[result.outcome];
const RESULT_COLUMNS = [
  column("id", (result) => result.id, {format: shortId}),
  column("outcome", (result) => OUTCOMES.indexOf(result.outcome), {format: (place) => OUTCOMES[place], tone: toneOf}),
  column("implementation", (result) => implName(result.position), {kind: "name"}),
  column("shape", (result) => `${opName(result.op)} ${result.sizes} ${result.dtype}`, {kind: "prose"}),
  numberColumn("calls", (result) => result.calls),
  isComparison && numberColumn("baseline", (result) => result.baseline?.median_us, duration),
  numberColumn("time", (result) => result.median_us, duration),
  isComparison && {...numberColumn("speed-up", (result) => result.speedup, ratio), tone: toneOf},
  column("error or note", remark, {kind: "prose"}),
].filter(Boolean);

function resultDetails(result) {
  const rates = [[result.tflops, "TFLOP/s"], [result.gb_per_s, "GB/s"]].filter(([rate]) => rate);
  const words = rates.map(([rate, unit]) => `${threeDigits(rate)} ${unit}`);
  if (result.peak_share) words.push(`${percent(result.peak_share)} of the card's peak`);
  return [
    ["logs", !result.logged && "This page's logs lack the shape, so add --logs with those that were replayed."],
    ["signature", preformatted(`${opName(result.op)} ${result.signature}`)],
    ["speed-up", result.speedup && `${ratio(result.speedup)}, with a confidence interval of ${interval(result)}.`],
    ["rate", words.join(", ")],
    ["models", result.models.join(", ")],
    ["it printed", preformatted(result.output)],
    ["traceback", preformatted(result.traceback)],
  ];
}

const resultTable = data.results && new Table("result-table", {
  key: "results",
  noun: "result",
  pageSize: 10,
  example: "wrong K=4096",
  details: resultDetails,
  command: (result) => replayCommand(result.id, ...data.results.flags, ...(result.logged ? data.logFlags : [])),
});

function showResultTable(state, results) {
  const {"results.impl": impl, "results.outcome": outcome, "results.id": id} = state;
  const matches = matcher(resultTable.words(state));
  const searched = RESULT_COLUMNS.slice(1).filter((each) => each.kind !== "number");
  // A baseline's time is already beside each of the others.
  const isNews = (result) => !isComparison || result.position || result.status !== "ok" || impl || id;
  const rows = results.filter((result) => {
    if (!isNews(result) || !passes(impl, String(result.position))) return false;
    if (!passes(outcome, result.outcome) || !passes(id, result.id)) return false;
    return !state["results.search"] || matches(result.id, [...searched.map((each) => cellText(each, result)), ...result.models].join(" "));
  });
  resultTable.show(state, RESULT_COLUMNS, rows, {
    extras: [
      impl && resultTable.chip(implName(Number(impl)), {"results.impl": ""}),
      outcome && resultTable.chip(outcome, {"results.outcome": ""}),
      id && resultTable.chip("chosen in a chart", {"results.id": ""}),
    ],
  });
}

const speedupChart = data.results && new Chart("speedups");
const rooflineChart = data.results && new Chart("roofline");

function resultMark(result, x, y, ...more) {
  const title = `${opName(result.op)} ${result.sizes} ${result.dtype}`;
  const lines = [title, `${implName(result.position)}: ${duration(result.median_us)}`, ...more];
  return {x, y, lines, open: () => openResults({"results.id": result.id})};
}

/** The first results, and a note for the chart's corner if there are more. */
function plotted(results) {
  const text = `the heaviest ${whole(MOST_POINTS)} of ${whole(results.length)}`;
  const note = {text, x: 1, y: 0, xref: "paper", yref: "paper", showarrow: false};
  return [results.slice(0, MOST_POINTS), results.length > MOST_POINTS ? [note] : []];
}

const legendName = (position) => shortened(implName(position), 30);
const symbolOf = (position) => (position ? [...SYMBOLS.keys()][(position - 1) % SYMBOLS.size] : "circle-open");

function drawSpeedups(results) {
  const [compared, annotations] = plotted(results.filter(isCompared));
  if (!compared.length) return speedupChart.hide();
  const parts = [];
  for (const [position] of IMPLEMENTATIONS) {
    for (const [verdict, color] of Object.entries(VERDICT_COLOURS)) {
      const own = compared.filter((result) => result.position === position && result.verdict === verdict);
      const marks = own.map((result) => {
        const baselineUs = result.baseline.median_us;
        const speedup = `${ratio(result.speedup)} (${interval(result)})`;
        return resultMark(result, baselineUs, result.speedup, `baseline: ${duration(baselineUs)}`, speedup);
      });
      const array = own.map((result) => (result.speedup_high ?? result.speedup) - result.speedup);
      const arrayminus = own.map((result) => result.speedup - (result.speedup_low ?? result.speedup));
      const style = {
        name: `${legendName(position)}: ${verdict}`,
        mode: "markers",
        marker: {color, size: 8, symbol: symbolOf(position)},
        error_y: {array, arrayminus, color, thickness: 1, width: 0},
      };
      if (own.length) parts.push(series(marks, style));
    }
  }
  speedupChart.draw(parts, {
    xaxis: logAxis("the baseline's measured time", compared.map((result) => result.baseline.median_us), duration),
    yaxis: logAxis("speed-up", [1, ...compared.map((result) => result.speedup)], (value) => `${threeDigits(value)}×`),
    shapes: [{type: "line", xref: "paper", x0: 0, x1: 1, y0: 1, y1: 1, line: {width: 1, color: "#1c2430"}}],
    annotations,
  });
}

function drawRoofline(results) {
  const [rated, annotations] = plotted(results.filter((result) => result.tflops > 0 && result.gb_per_s > 0));
  if (!rated.length) return rooflineChart.hide();
  const intensity = (result) => (1e3 * result.tflops) / result.gb_per_s;
  const parts = IMPLEMENTATIONS.map(([position]) => {
    const own = rated.filter((result) => result.position === position);
    const marks = own.map((result) => resultMark(result, intensity(result), result.tflops, `${threeDigits(result.tflops)} TFLOP/s`));
    const marker = {color: COLOURS[position % COLOURS.length], size: position ? 8 : 11, symbol: symbolOf(position), opacity: 0.85};
    return series(marks, {name: marks.length ? legendName(position) : "", mode: "markers", marker});
  });
  const best = (rate) => allResults.reduce((most, result) => Math.max(most, result[rate] ?? 0), 0);
  const [tflops, terabytes] = [best("tflops"), best("gb_per_s") / 1e3];
  const xaxis = logAxis("FLOPs per byte", rated.map(intensity), quantity);
  const x = [...xaxis.range.map((end) => 10 ** end), tflops / terabytes].sort((a, b) => a - b);
  const line = {color: "#1c2430", dash: "dash", width: 1};
  const roof = decoration({x, y: x.map((at) => Math.min(tflops, at * terabytes)), mode: "lines", line});
  const yaxis = logAxis("TFLOP/s", [tflops, ...rated.map((result) => result.tflops)], (value) => String(threeDigits(value)));
  rooflineChart.draw([...parts, roof], {xaxis, yaxis, annotations});
}

function showResults(results) {
  byId("setting").textContent = settingText(results);
  byId("result-warnings").replaceChildren(...resultWarnings(results).map((text) => warning(text)));
  const cards = IMPLEMENTATIONS.map(([position]) => [position, results.filter((result) => result.position === position)]);
  // The baseline is the least news, so it comes last.
  const ordered = [...cards.slice(1), ...cards.slice(0, 1)].filter(([, own]) => own.length);
  byId("implementations").replaceChildren(...ordered.map(([position, own]) => implementationCard(position, own)));
  drawSpeedups(results);
  drawRoofline(results);
}
