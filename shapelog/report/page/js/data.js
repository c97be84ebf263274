// The packed rows, and their sums under the filters.

const FILTERS = ["model", "run", "suite", "mode", "phase", "family", "dtype"];

async function unpack(text) {
  const letters = atob(text);
  const bytes = new Uint8Array(letters.length).map((_, place) => letters.charCodeAt(place));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

const data = await unpack(byId("data").textContent);

const decoded = (column) => (column.codes ? column.codes.map((code) => column.values[code]) : column);

function decodedColumns(columns) {
  return Object.fromEntries(Object.entries(columns).map(([name, column]) => [name, decoded(column)]));
}

const passes = (wanted, value) => !wanted || wanted === (value ?? "none");

function runPasses(run, filters) {
  return ["model", "run", "suite", "mode"].every((name) => passes(filters[name], run[name]));
}

/**
 * The signatures of a log, and the rows that count them. A row is a place in the columns of `rows`.
 * A signature with no id stands in for those that the page had no room to list.
 */
class Log {
  constructor(packed) {
    const columns = decodedColumns(packed.signatures);
    this.rows = decodedColumns(packed.rows);
    this.signatures = columns.id.map((id, place) => ({
      id,
      op: opName(columns.op[place]),
      family: columns.family[place],
      dtype: columns.dtype[place],
      mask: columns.mask[place],
      kernels: columns.kernels[place],
      text: columns.text[place],
      inputs: columns.inputs[place],
      flops: columns.flops[place],
      bytes: columns.bytes[place],
      sizes: columns.sizes[place],
      rows: [],
    }));
    this.rows.signature.forEach((place, row) => this.signatures[place].rows.push(row));
  }

  runOf(row) {
    return data.runs[this.rows.run[row]];
  }

  /**
   * `shapes` are the signatures that pass, each with its sums, the heaviest first. A shape's
   * `share` is of the selection's time with each model counting equally, as in `shapelog show`.
   */
  select(filters) {
    const {rows} = this;
    const isWanted = data.runs.map((run) => runPasses(run, filters));
    const runs = data.runs.map((run) => ({run, calls: 0, us: 0, hasRows: false, families: new Map(), notes: new Set()}));
    const bases = new Set();
    const shapes = [];
    for (const signature of this.signatures) {
      if (!passes(filters.family, signature.family) || !passes(filters.dtype, signature.dtype)) continue;
      const kept = signature.rows.filter((row) => isWanted[rows.run[row]] && passes(filters.phase, rows.phase[row]));
      if (!kept.length) continue;
      const shape = {signature, rows: kept, calls: 0, stepCalls: 0, us: 0, share: 0, isEstimated: false};
      for (const row of kept) {
        const totals = runs[rows.run[row]];
        shape.calls += rows.calls[row];
        shape.stepCalls += rows.stepCalls[row];
        shape.isOnOneCard = (shape.isOnOneCard ?? true) && totals.run.gpu === this.runOf(kept[0]).gpu;
        shape.us += rows.us[row];
        shape.isEstimated ||= rows.basis[row] !== "measured";
        totals.hasRows = true;
        totals.calls += rows.calls[row];
        totals.us += rows.us[row];
        totals.notes.add(rows.caveats[row]);
        addTo(totals.families, signature.family, rows.us[row]);
        if (rows.us[row]) {
          bases.add(rows.basis[row]);
          totals.isEstimated ||= rows.basis[row] !== "measured";
        }
      }
      shapes.push(shape);
    }

    const modelUs = new Map();
    for (const {run, us} of runs) {
      if (us) addTo(modelUs, run.model, us);
    }
    const weights = data.runs.map((run) => 1 / (modelUs.get(run.model) ?? Infinity) / (modelUs.size || 1));
    for (const shape of shapes) {
      for (const row of shape.rows) shape.share += rows.us[row] * weights[rows.run[row]];
    }
    shapes.sort((a, b) => b.share - a.share || b.calls - a.calls);

    const logged = runs.filter((totals) => totals.hasRows);
    for (const totals of logged) totals.caveats = caveatsIn([...totals.notes]);
    return {shapes, listed: shapes.filter((shape) => shape.signature.id), runs: logged, modelUs, bases};
  }

  /** For a search, which should find a row by any of them. */
  allModels(shape) {
    return distinct(shape.rows.map((row) => this.runOf(row).model)).join(" ");
  }

  /** `hf_Bert +2`: the model that calls it most, and how many others do. */
  modelsText(shape) {
    if (shape.rows.length === 1) return this.runOf(shape.rows[0]).model;
    const calls = new Map();
    for (const row of shape.rows) addTo(calls, this.runOf(row).model, this.rows.calls[row]);
    const [[first]] = largestFirst(calls);
    return calls.size > 1 ? `${first} +${calls.size - 1}` : first;
  }
}

/** Each of these texts is one row's caveats, joined by commas. */
const caveatsIn = (texts) => distinct(texts.flatMap((text) => text.split(","))).filter(Boolean).sort();

function meaningOf(caveat) {
  return Object.hasOwn(data.caveats, caveat) ? data.caveats[caveat] : "This release does not know this caveat.";
}

const replayCommand = (id, ...flags) => shellCommand(["shapelog", "replay", id, ...flags]);

const log = new Log(data.calls);
const STEP_US = data.runs.map(() => 0);
log.rows.run.forEach((run, row) => (STEP_US[run] += log.rows.us[row]));

/** Times on different cards are never added together. */
const ifOnOneCard = (shape, us) => (shape.isOnOneCard && Number.isFinite(us) ? us : null);
