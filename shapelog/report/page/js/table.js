// A table that sorts by any column, turns pages, and can be searched.
//
// A column has a `title` and a `value(row)`, by which it sorts. It may also have a `format` for that
// value, a `kind` (number, name or prose) and a `tone(row)`. Numbers are not searched.

const ALPHABET = new Intl.Collator("en", {numeric: true});

const column = (title, value, more = {}) => ({title, value, ...more});
const numberColumn = (title, value, format = whole) => column(title, value, {kind: "number", format});

function cellText({value, format = String}, row) {
  const found = value(row);
  return found === null || found === undefined ? "" : format(found, row);
}

function sortedRows(rows, {value}, descending) {
  const keyed = rows.map((row) => [value(row) ?? "", row]);
  const given = keyed.filter(([key]) => key !== "");
  const compare = given.every(([key]) => typeof key === "number") ? (a, b) => a - b : ALPHABET.compare;
  given.sort(([a], [b]) => (descending ? compare(b, a) : compare(a, b)));
  return [...given, ...keyed.filter(([key]) => key === "")].map(([, row]) => row);
}

const wordsOf = (search = "") => search.toLowerCase().split(/\s+/).filter(Boolean);

const FAMILIES = new Set(log.signatures.map(({family}) => family));

/**
 * Tests a row's id and text for every word. `768` is not found in `7680`, nor in an id. Neither is
 * `heads=8` in `kv_heads=8`, nor a family such as `gemm` in a longer word.
 */
function matcher(words) {
  const tests = words.map((word) => {
    let literal = word.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&");
    if (word.includes("=")) literal = `(?<!\\w)${literal}`;
    if (FAMILIES.has(word)) literal = `(?<![a-z])${literal}(?![a-z])`;
    const pattern = new RegExp(literal.replace(/^(?=\d)/, "(?<!\\d)").replace(/(?<=\d)$/, "(?!\\d)"), "i");
    return (id, text) => pattern.test(text) || (word.length >= 6 && id.startsWith(word));
  });
  return (id, text) => tests.every((test) => test(id, text));
}

class Table {
  /**
   * `key` prefixes the table's keys in the address. `details(row)` gives the pairs that a row opens
   * to show, and `command(row)` the command to copy. `example` gives the table a search box.
   */
  constructor(id, {key, noun, pageSize = 15, details, command, example}) {
    Object.assign(this, {key, noun, pageSize, details, command, page: 0});
    this.extras = element("span", {className: "extras"});
    this.count = element("span", {className: "hint count", role: "status"});
    this.head = element("tr", {});
    this.body = element("tbody", {});
    if (example) {
      this.search = element("input", {type: "search", placeholder: `Search, such as: ${example}`});
      this.search.ariaLabel = `Search the ${noun}s`;
      this.search.oninput = () => address.change({[`${key}.search`]: this.search.value}, {replace: true});
    }
    const table = element("table", {ariaLabel: `${noun}s`}, element("thead", {}, this.head), this.body);
    this.frame = element("div", {className: "scroll"}, table);
    const toolbar = element("div", {className: "toolbar"}, this.search, this.extras, this.count);
    byId(id).append(toolbar, this.frame, this.makePager());
  }

  makePager() {
    this.previous = button("Previous", () => this.turnTo(this.page - 1));
    this.next = button("Next", () => this.turnTo(this.page + 1));
    this.pageInput = element("input", {type: "number", min: 1});
    this.pageInput.onchange = () => this.turnTo(Math.floor(this.pageInput.value) - 1);
    this.pageCount = element("span", {});
    const place = element("label", {}, "Page ", this.pageInput, this.pageCount);
    this.pager = element("div", {className: "pager"}, this.previous, place, this.next);
    return this.pager;
  }

  words(state) {
    return wordsOf(state[`${this.key}.search`]);
  }

  /** A button that names what narrows the table, and undoes it. */
  chip(label, changes) {
    const undo = () => {
      address.change(changes);
      this.search.focus();
    };
    return Object.assign(button(`${label} ✕`, undo, "chip"), {ariaLabel: `Remove: ${label}`});
  }

  /** `rows` come in their own order, which is that of the column titled `rankedBy`. */
  show(state, columns, rows, {rankedBy, extras = []} = {}) {
    // Only a change to the filters or to this table sends its reader back to the first page.
    const own = Object.entries(state).filter(([name]) => FILTERS.includes(name) || name.startsWith(`${this.key}.`));
    const view = JSON.stringify(own);
    if (view === this.view) return;
    this.view = view;

    const sort = state[`${this.key}.sort`] ?? "";
    const sortColumn = columns.find(({title}) => title === sort.replace(/^-/, ""));
    const descending = sortColumn ? sort.startsWith("-") : true;
    this.columns = columns;
    this.rows = sortColumn ? sortedRows(rows, sortColumn, descending) : rows;
    if (this.search) this.search.value = state[`${this.key}.search`] ?? "";
    this.extras.replaceChildren(...extras.filter(Boolean));
    this.frame.hidden = !rows.length;
    this.showHead(sortColumn?.title ?? rankedBy, descending);
    this.turnTo(0);
  }

  showHead(sortedBy, descending) {
    const focused = this.head.contains(document.activeElement) && document.activeElement.textContent;
    const cells = this.columns.map(({title, kind = ""}) => {
      const isSorted = title === sortedBy;
      const nextDescends = isSorted ? !descending : kind === "number";
      const sort = () => address.change({[`${this.key}.sort`]: `${nextDescends ? "-" : ""}${title}`});
      const cell = element("th", {scope: "col", className: kind}, button(title, sort));
      if (isSorted) cell.ariaSort = descending ? "descending" : "ascending";
      return cell;
    });
    this.head.replaceChildren(...cells, ...(this.command ? [element("th", {scope: "col"}, "replay")] : []));
    cells.find((cell) => cell.textContent === focused)?.firstChild.focus();
  }

  turnTo(page) {
    const pages = Math.max(Math.ceil(this.rows.length / this.pageSize), 1);
    this.page = Math.min(Math.max(page, 0), pages - 1);
    const start = this.page * this.pageSize;
    const shown = this.rows.slice(start, start + this.pageSize);
    this.body.replaceChildren(...shown.map((row) => this.line(row)));

    const range = pages > 1 ? `${whole(start + 1)} to ${whole(start + shown.length)} of ` : "";
    this.count.textContent = shown.length ? range + plural(this.rows.length, this.noun) : `No ${this.noun} matches.`;
    this.pager.hidden = pages === 1;
    Object.assign(this.pageInput, {max: pages, value: this.page + 1});
    this.pageCount.textContent = ` of ${whole(pages)}`;
    const pressed = document.activeElement;
    this.previous.disabled = this.page === 0;
    this.next.disabled = this.page === pages - 1;
    if (pressed.disabled && this.pager.contains(pressed)) this.pageInput.focus();
  }

  line(row) {
    const cells = this.columns.map((each) => {
      const className = `${each.kind ?? ""} ${each.tone?.(row) ?? ""}`.trim();
      const text = cellText(each, row);
      const cell = element("td", {className}, ...(text && each.kind === "name" ? breakable(text) : [text]));
      cell.dataset.title = each.title;
      return cell;
    });
    const line = element("tr", {}, ...cells);
    if (!this.details) return line;

    const opener = button("", () => this.toggle(line, opener, row), "link");
    opener.append(...cells[0].childNodes);
    opener.ariaExpanded = "false";
    cells[0].replaceChildren(opener);
    if (this.command) {
      const copier = button("copy", () => this.copy(line, opener, copier, row), "link");
      copier.title = this.command(row);
      line.append(element("td", {}, copier));
    }
    return line;
  }

  toggle(line, opener, row) {
    const opens = opener.ariaExpanded === "false";
    opener.ariaExpanded = String(opens);
    if (!opens) {
      line.nextSibling.remove();
      return;
    }
    const pairs = [["replay", this.command && preformatted(this.command(row))], ...this.details(row)];
    const cell = element("td", {colSpan: line.cells.length}, element("dl", {}, ...definitions(pairs)));
    line.after(element("tr", {className: "details"}, cell));
  }

  async copy(line, opener, copier, row) {
    try {
      await navigator.clipboard.writeText(this.command(row));
      copier.textContent = "copied";
      setTimeout(() => (copier.textContent = "copy"), 2000);
    } catch {
      // A page that is served over plain HTTP has no clipboard, so select the command instead.
      if (opener.ariaExpanded === "false") this.toggle(line, opener, row);
      getSelection().selectAllChildren(line.nextSibling.querySelector("pre"));
    }
  }
}
