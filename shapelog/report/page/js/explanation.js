// One chosen run: a flame graph of its modules, its memory at the peak, and what to change.

const KIND_COLOURS = new Map(
  ["weights", "gradients", "optimizer", "activations"].map((kind, place) => [kind, COLOURS[place]]).concat([["other", GREY]]),
);
const NARROWEST_FRAME = 0.004;
const gibibytes = (bytes) => `${(bytes / 2 ** 30).toFixed(2)} GiB`;

const HOLDER_COLUMNS = [
  column("kind", ([kind]) => kind),
  numberColumn("memory", ([, , , bytes]) => bytes, gibibytes),
  column("made at", ([, , source]) => source, {kind: "prose"}),
  column("module", ([, module]) => module, {kind: "prose"}),
];
const holderTable = new Table("holder-table", {key: "holders", noun: "holder", pageSize: 6});

/** A tree of modules, whose leaves are source lines. `layers.*` is one level. */
function moduleTree(times) {
  const frame = (name, path) => ({name, path, us: 0, children: new Map()});
  const root = frame("the whole step", []);
  for (const [module, source, phase, us] of times) {
    const names = module?.match(/[^.]+(\.\*)*/g) ?? [phase === "optimizer" ? "optimizer" : "outside any module"];
    let parent = root;
    root.us += us;
    for (const name of source ? [...names, source] : names) {
      if (!parent.children.has(name)) parent.children.set(name, frame(name, [...parent.path, name]));
      parent = parent.children.get(name);
      parent.isLine = name === source;
      parent.us += us;
    }
  }
  return root;
}

const zoomTo = (path) => address.change({frame: path.join(" > ")});

function frameElement(frame, parentUs, shownUs, stepUs) {
  const label = `${frame.isLine ? frame.name.split("/").at(-1) : frame.name} ${percent(frame.us / stepUs)}`;
  const head = button(label, () => zoomTo(frame.path), frame.isLine ? "line" : "");
  head.title = `${frame.path.join(" > ") || frame.name}: ${duration(frame.us)}, ${percent(frame.us / stepUs)} of the step`;
  const children = [...frame.children.values()].filter(({us}) => us > NARROWEST_FRAME * shownUs).sort((a, b) => b.us - a.us);
  const below = element("div", {}, ...children.map((child) => frameElement(child, frame.us, shownUs, stepUs)));
  const node = element("div", {className: "frame"}, head, below);
  node.style.width = `${(100 * frame.us) / parentUs}%`;
  return node;
}

function showFlameGraph(state, times) {
  const root = moduleTree(times);
  const path = state.frame ? state.frame.split(" > ") : [];
  const shown = path.reduce((frame, name) => frame.children.get(name) ?? frame, root);
  const back = shown !== root && button("Show the whole step", () => zoomTo([]), "link");
  const caption = shown !== root && element("p", {}, `${shown.path.join(" > ")}: ${duration(shown.us)}. `, back);
  byId("flames").replaceChildren(caption || "", root.us ? frameElement(shown, shown.us, shown.us, root.us) : "");
}

function showMemory(state, memory) {
  const kinds = new Map();
  for (const [kind, , , bytes] of memory) addTo(kinds, kind, bytes);
  const held = [...KIND_COLOURS].filter(([kind]) => kinds.has(kind));
  const parts = held.map(([kind, color]) => {
    const part = element("span", {});
    Object.assign(part.style, {background: color, flexGrow: kinds.get(kind)});
    return part;
  });
  const legend = held.map(([kind, color]) => legendItem({name: `${kind} ${gibibytes(kinds.get(kind))}`, type: "bar", marker: {color}}));
  byId("memory").hidden = !memory.length;
  byId("memory").querySelector(".stack").replaceChildren(...parts);
  byId("memory").querySelector(".legend").replaceChildren(...legend);
  holderTable.show(state, HOLDER_COLUMNS, memory, {rankedBy: "memory"});
}

function showAdvice({advice, wallUs}) {
  const items = advice.map(([kind, module, source, us, text]) => {
    const saving = us === null ? "an unknown time" : `~${duration(us)}, ${percent(us / wallUs)} of the step`;
    const place = source ?? module;
    return element("li", {}, element("strong", {}, `${kind}: saves ${saving}. `), text, place && element("code", {}, place));
  });
  const nothing = element("p", {}, "Nothing that shapelog looks for would save 2% of the step.");
  byId("advice").replaceChildren(items.length ? element("ol", {}, ...items) : nothing);
}

function showExplanation(state) {
  const runs = data.runs.filter((run) => run.status === "ok" && runPasses(run, state));
  const [run] = runs;
  const found = runs.length === 1 && Object.hasOwn(data.explanations, run.run) && data.explanations[run.run];
  byId("one-run").hidden = !runs.length;
  byId("explanation").hidden = !found;
  let summary = "Choose a run in the filters to see where its time and memory go, and what to change.";
  if (found) {
    const peak = run.gpu_peak_bytes ? ` Its peak is ${gibibytes(run.gpu_peak_bytes)}${run.fits === false ? ", which does not fit" : ""}.` : "";
    summary = `${runName(run)} (${run.execution}): one step takes ${duration(sum(found.times, (time) => time[3]))} of ${found.basis}.${peak}`;
    showFlameGraph(state, found.times);
    showMemory(state, found.memory);
    showAdvice(found);
  } else if (runs.length === 1) {
    summary = `This page does not explain this run. Use: ${shellCommand(["shapelog", "explain", "--run", run.run, ...data.logFlags])}`;
  }
  byId("run-summary").textContent = summary;
}
