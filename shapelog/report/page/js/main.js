// The filters, and drawing the page from its address.

const filterForm = byId("filters");

function filterChoices(name) {
  const logs = [log, patternLog].filter(Boolean);
  if (name === "phase") return logs.flatMap(({rows}) => distinct(rows.phase));
  if (name === "model") return [...MODELS, ...allResults.flatMap(({models}) => models)];
  if (name === "run") return [];  // which follow the other filters
  if (name === "suite" || name === "mode") return data.runs.map((run) => run[name] ?? "none");
  return [...logs.flatMap(({signatures}) => signatures), ...allResults].map((each) => each[name]);
}

function setUpFilters() {
  for (const name of FILTERS) {
    const select = filterForm.elements[name];
    const choices = distinct(filterChoices(name)).sort(ALPHABET.compare);
    select.append(new Option("all", ""), ...choices.map((choice) => new Option(choice, choice)));
    const outdated = ["model", "suite", "mode"].includes(name) ? {run: ""} : {};
    select.onchange = () => address.change({...outdated, frame: "", [name]: select.value});
  }
  byId("clear").onclick = () => {
    address.change(Object.fromEntries(Object.keys(address.read()).map((key) => [key, ""])));
    filterForm.elements.model.focus();
  };
}

function showFilters(state) {
  const runs = data.runs.filter((run) => run.status === "ok" && runPasses(run, {...state, run: ""}));
  const options = runs.map((run) => new Option(runName(run), run.run)).sort((a, b) => ALPHABET.compare(a.text, b.text));
  filterForm.elements.run.replaceChildren(new Option("all", ""), ...options);
  for (const name of FILTERS) {
    const select = filterForm.elements[name];
    const value = state[name] ?? "";
    // An address may come from another report, and name what this one lacks.
    if (![...select.options].some((option) => option.value === value)) select.add(new Option(value, value));
    select.value = value;
    select.classList.toggle("chosen", value !== "");
  }
  byId("clear").disabled = !Object.keys(state).length;
}

function showContents() {
  const headings = document.querySelectorAll("section:not([hidden]) h2");
  const links = [...headings].map((heading) => button(heading.textContent, () => goTo(heading), "link"));
  document.querySelector("nav").replaceChildren(...links);
}

// What the charts were last drawn for. Searching and sorting need only the tables again.
let drawn = {};

function render() {
  const state = address.read();
  const key = JSON.stringify([...FILTERS.map((name) => state[name]), state.bars, document.body.clientWidth]);
  showFilters(state);
  if (key !== drawn.key) {
    const patterns = patternLog ? selectPatterns(state) : [];
    drawn = {key, selection: log.select(state), patterns, results: selectResults(state)};
    if (data.results) showResults(drawn.results);
    showWorkload(state, drawn.selection);
    byId("shapes").hidden = !drawn.selection.shapes.length;
    showShapeCharts(state, drawn.selection);
    showPatternChart(patterns);
  }
  if (data.results) showResultTable(state, drawn.results);
  showShapeTable(state, drawn.selection);
  showPatternTable(state, drawn.patterns);
  showRuns(state, drawn.selection);
  showExplanation(state);
  showContents();
}

setUpFilters();
render();
addEventListener("hashchange", render);
addEventListener("resize", render);
document.body.dataset.ready = "true";
