// Where the selection's time goes: its totals, and its models and ops.

const MOST_BARS = 16;
const THE_REST = "the rest";
const modelChart = new Chart("models");
const opChart = new Chart("ops");

function basisText({bases, modelUs}) {
  const cards = [...bases].filter((basis) => basis !== "measured" && basis !== "cpu").sort();
  const kinds = [
    bases.has("measured") && "GPU time that a trace measured",
    cards.length && `estimated GPU-busy time on ${cards.join(" and ")}`,
    bases.has("cpu") && "roughly estimated CPU time",
  ].filter(Boolean);
  if (!kinds.length) return "";
  const sentences = [`Times are ${kinds.join(", or else ")}.`];
  if (cards.length || bases.has("cpu")) {
    sentences.push("A ~ marks an estimate.", ...data.calls.notes.map((note) => `Note that ${note.split(";")[0]}.`));
  }
  if (modelUs.size > 1) sentences.push("In a share, each model counts equally.");
  return sentences.join(" ");
}

function showSummary(selection) {
  const {shapes, listed, runs} = selection;
  const models = distinct(runs.map(({run}) => run.model));
  const more = listed.length < shapes.length ? "more than " : "";
  const counts = `${plural(sum(runs, (totals) => totals.calls), "call")} of ${more}${plural(listed.length, "shape")}`;
  byId("summary").textContent = runs.length
    ? `${counts}, from ${plural(runs.length, "run")} of ${plural(models.length, "model")}.`
    : "No logged call matches the filters.";
  byId("basis").textContent = basisText(selection);
}

const colouredFamily = (family) => (FAMILY_COLOURS.has(family) ? family : THE_REST);

function drawModels(state, {runs, modelUs}) {
  const ranked = largestFirst(modelUs);
  const shown = state.bars === "all" ? ranked : ranked.slice(0, MOST_BARS);
  Object.assign(byId("all-models"), {
    hidden: ranked.length <= MOST_BARS,
    textContent: state.bars === "all" ? `Show the ${MOST_BARS} longest` : `Show all ${ranked.length} models`,
    onclick: () => address.change({bars: state.bars === "all" ? "" : "all"}),
  });
  if (!shown.length) return modelChart.hide();

  const marks = new Map([...FAMILY_COLOURS.keys(), THE_REST].map((name) => [name, []]));
  const totals = shown.map(([model, modelTotal], y) => {
    const own = runs.filter(({run}) => run.model === model);
    const estimate = {isEstimated: own.some((each) => each.isEstimated)};
    const families = new Map();
    for (const each of own) each.families.forEach((us, family) => addTo(families, family, us));
    for (const [family, us] of largestFirst(families).filter(([, us]) => us)) {
      const lines = [model, `${family}: ${own.length > 1 ? "" : `${shapeTime(us, estimate)}, `}${percent(us / modelTotal)} of its time`];
      marks.get(colouredFamily(family)).push({x: us / modelTotal, y, lines, open: () => openShapes({model, family})});
    }
    return own.length > 1 ? plural(own.length, "run") : shapeTime(modelTotal, estimate);
  });
  const used = [...marks].filter(([, own]) => own.length);
  const parts = used.map(([name, own]) => bars(own, name, FAMILY_COLOURS.get(name) ?? GREY));
  const xaxis = {title: {text: "share of the model's time"}, tickformat: ".0%", range: [0, 1]};
  modelChart.draw(parts, barLayout(shown.map(([model]) => model), totals, xaxis));
}

function drawOps({shapes}) {
  const shares = new Map();
  const families = new Map();
  for (const {signature, share} of shapes) {
    if (!share) break;
    addTo(shares, signature.op, share);
    families.set(signature.op, signature.family);
  }
  const shown = largestFirst(shares).slice(0, MOST_BARS);
  if (!shown.length) return opChart.hide();
  const marks = shown.map(([op, share], y) => ({
    x: share,
    y,
    lines: [`${op} (${families.get(op)})`, `${percent(share)} of the time`],
    open: () => openShapes({"shapes.op": op}),
  }));
  const colours = shown.map(([op]) => FAMILY_COLOURS.get(families.get(op)) ?? GREY);
  const names = shown.map(([op]) => op.replace(/^aten\.(_scaled_dot_product_)?/, ""));
  const xaxis = {title: {text: "share of the time"}, tickformat: ".0%"};
  opChart.draw([bars(marks, "", colours)], barLayout(names, shown.map(([, share]) => percent(share)), xaxis));
}

function showWorkload(state, selection) {
  showSummary(selection);
  drawModels(state, selection);
  drawOps(selection);
}
