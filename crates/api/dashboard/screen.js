// A terminal's screen: enough of xterm's sequences for shells, pagers and editors.

import { html } from "./dom.js";

const SCROLLBACK = 500;
const LONGEST_SEQUENCE = 4096;
const BLANK = { text: " ", style: "" };
// Cells are replaced and never changed, so all blank ones can be the same.
/* oxlint-disable no-array-fill-with-reference-type */
/* oxlint-disable no-control-regex */
const SEQUENCE =
  /^\x1b(?:\[([?>=]?)([\d;:]*)[ -/]*([@-~])|[\]P][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*([0-OQ-Z\\^-~]))/;
const UNFINISHED = /^\x1b(?:\[[ -?]*|[\]P][^\x07\x1b]*\x1b?|[ -/]*)$/;

export class Screen {
  x = 0;
  y = 0;
  past = [];
  pen = {};
  unread = "";
  saved = { x: 0, y: 0 };
  /** The usual screen, while a program has the other. */
  hidden = null;
  applicationKeys = false;

  constructor(columns, rows) {
    Object.assign(this, { columns, rows, top: 0, bottom: rows - 1 });
    this.lines = this.blankLines(rows);
  }

  blankLines(count) {
    return Array.from({ length: count }, () => Array.from({ length: this.columns }, () => BLANK));
  }

  write(text) {
    let rest = this.unread + text;
    while (rest) {
      if (rest[0] !== "\x1b") {
        const end = rest.indexOf("\x1b");
        for (const character of end < 0 ? rest : rest.slice(0, end)) this.put(character);
        rest = end < 0 ? "" : rest.slice(end);
        continue;
      }
      const found = SEQUENCE.exec(rest);
      if (!found && rest.length < LONGEST_SEQUENCE && UNFINISHED.test(rest)) break;
      if (found?.[3]) this.control(found[1], found[2].split(";").map(Number), found[3]);
      else if (found?.[0].length === 2) this.escape(found[4]);
      rest = rest.slice(found?.[0].length ?? 1);
    }
    this.unread = rest;
  }

  put(character) {
    if (character === "\n") this.down();
    else if (character === "\r") this.x = 0;
    else if (character === "\b") this.move(this.x - 1, this.y);
    else if (character === "\t") this.move((this.x | 7) + 1, this.y);
    if (character < " ") return;
    if (this.x >= this.columns) {
      this.x = 0;
      this.down();
    }
    const style = Object.values(this.pen).filter(Boolean).join(" ");
    this.lines[this.y][this.x++] = { text: character, style };
  }

  move(x, y) {
    this.x = Math.max(0, Math.min(x, this.columns - 1));
    this.y = Math.max(0, Math.min(y, this.rows - 1));
  }

  down() {
    if (this.y !== this.bottom) return this.move(this.x, this.y + 1);
    if (this.top === 0 && !this.hidden) this.past.push(this.lines[0]);
    if (this.past.length > SCROLLBACK) this.past.shift();
    this.scroll(this.top, 1);
  }

  /** Moves the lines from `first` to the region's end up, or down by a negative count. */
  scroll(first, count) {
    const region = this.lines.slice(first, this.bottom + 1);
    const blank = this.blankLines(Math.min(Math.abs(count), region.length));
    const moved = count > 0 ? [...region.slice(count), ...blank] : [...blank, ...region];
    this.lines.splice(first, region.length, ...moved.slice(0, region.length));
  }

  escape(letter) {
    if (letter === "7") this.saved = { x: this.x, y: this.y };
    else if (letter === "8") this.move(this.saved.x, this.saved.y);
    else if (letter === "M" && this.y === this.top) this.scroll(this.top, -1);
    else if (letter === "M") this.move(this.x, this.y - 1);
  }

  control(prefix, numbers, letter) {
    const { x, y, columns, rows } = this;
    const [first, second] = numbers;
    const [count, line] = [Math.min(first || 1, 1000), this.lines[y]];
    if (prefix === "?" && "hl".includes(letter)) return this.mode(first, letter === "h");
    if (prefix) return;
    const eraseLine = () => line.fill(BLANK, first ? 0 : x, first === 1 ? x + 1 : columns);
    const shift = (cells) =>
      (this.lines[y] = [...cells, ...this.blankLines(1)[0]].slice(0, columns));
    const actions = {
      A: () => this.move(x, y - count),
      B: () => this.move(x, y + count),
      C: () => this.move(x + count, y),
      D: () => this.move(x - count, y),
      G: () => this.move(count - 1, y),
      H: () => this.move((second || 1) - 1, count - 1),
      d: () => this.move(x, count - 1),
      J: () => {
        eraseLine();
        const others = this.lines.slice(first ? 0 : y + 1, first === 1 ? y : rows);
        for (const other of others) other.fill(BLANK);
      },
      K: eraseLine,
      L: () => this.scroll(y, -count),
      M: () => this.scroll(y, count),
      P: () => shift(line.toSpliced(x, count)),
      S: () => this.scroll(this.top, count),
      T: () => this.scroll(this.top, -count),
      X: () => line.fill(BLANK, x, x + count),
      "@": () => shift(line.toSpliced(x, 0, ...Array.from({ length: count }, () => BLANK))),
      m: () => this.paint(numbers),
      r: () => {
        this.bottom = Math.min(second || rows, rows) - 1;
        this.top = Math.min(count - 1, this.bottom);
        this.move(0, 0);
      },
    };
    actions[letter]?.();
  }

  mode(number, on) {
    if (number === 1) this.applicationKeys = on;
    if (number !== 1049 || on === Boolean(this.hidden)) return;
    const { lines, x, y } = this;
    Object.assign(this, on ? { lines: this.blankLines(this.rows) } : this.hidden);
    this.hidden = on ? { lines, x, y } : null;
  }

  paint(numbers) {
    while (numbers.length > 0) {
      const number = numbers.shift();
      if (number === 0) this.pen = {};
      else if (number === 1 || number === 22) this.pen.bold = number === 1 && "bold";
      else if (number === 7 || number === 27) this.pen.inverse = number === 7 && "inverse";
      else if (number === 38 || number === 48) numbers.splice(0, numbers[0] === 5 ? 2 : 4);
      else if (number === 39) this.pen.colour = false;
      else if ([3, 9].includes(Math.floor(number / 10))) this.pen.colour = `c${number % 10}`;
    }
  }

  draw() {
    const drawLine = (cells) => {
      const runs = [];
      for (const [x, cell] of cells.entries()) {
        const style = cells === this.lines[this.y] && x === this.x ? "inverse" : cell.style;
        if (runs.at(-1)?.style === style) runs.at(-1).text += cell.text;
        else runs.push({ text: cell.text, style });
      }
      return html(
        "div",
        {},
        runs.map(({ text, style }) => html("span", { class: style }, text)),
      );
    };
    return [...(this.hidden ? [] : this.past), ...this.lines].map(drawLine);
  }
}
