// A program's output as a page shows it: with its colours, and without the codes for a terminal.

import { html } from "./ui.js";

/* oxlint-disable no-control-regex */
const SEQUENCE = /(\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[ -/]*[0-~])/;
const STYLE = /^\x1b\[([\d;]*)m$/;
/** What a carriage return lets the rest of its line overwrite, as in a progress bar. */
const OVERWRITTEN = /(?<=^|\n)[^\n]*\r(?=[^\r\n])/g;

/** @param {string} text */
export function coloured(text) {
  let [colour, weight] = ["", ""];
  return text
    .replaceAll(OVERWRITTEN, "")
    .split(SEQUENCE)
    .map((piece, n) => {
      if (n % 2 === 0)
        return piece && (colour || weight)
          ? html`<span class="${colour} ${weight}">${piece}</span>`
          : piece;
      const codes = STYLE.exec(piece)?.[1].split(";").map(Number) ?? [];
      // The numbers after 38 and 48 describe a colour that is not one of the eight.
      const extended = codes.findIndex((code) => code === 38 || code === 48);
      for (const code of extended < 0 ? codes : codes.slice(0, extended)) {
        if (code === 0 || code === 39) colour = "";
        if (code === 0 || code === 1 || code === 22) weight = code === 1 ? "bold" : "";
        if ((code >= 30 && code <= 37) || (code >= 90 && code <= 97)) colour = `c${code % 10}`;
      }
      return "";
    });
}
