//! Aligned columns.

use std::fmt;
use std::io::IsTerminal;

use anyhow::Result;
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

use crate::global::{Global, Output};
use crate::print;

/// Whether results are to be printed as a table, and not as JSON.
pub fn wants_table(global: &Global) -> bool {
    global.output.map_or_else(|| std::io::stdout().is_terminal(), |asked| asked == Output::Table)
}

/// A table of `N` columns, which escapes the control characters in its cells.
#[derive(Debug)]
pub struct Table<const N: usize>(Vec<[String; N]>);

impl<const N: usize> Table<N> {
    pub fn new(headings: [&str; N]) -> Self {
        Self(vec![headings.map(str::to_owned)])
    }

    pub fn row(&mut self, cells: [String; N]) {
        let cell = |text: String| if text.is_empty() { "-".into() } else { print::escaped(&text) };
        self.0.push(cells.map(cell));
    }

    pub fn print(&self) -> Result<()> {
        print::bytes(self.to_string().as_bytes())
    }
}

impl<const N: usize> fmt::Display for Table<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let widths: [usize; N] =
            std::array::from_fn(|at| self.0.iter().map(|row| row[at].width()).max().unwrap_or(0));
        self.0.iter().try_for_each(|row| {
            let padded = row.iter().zip(widths);
            let padded =
                padded.map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.width()));
            writeln!(f, "{}", padded.collect::<Vec<_>>().join("  ").trim_end())
        })
    }
}

/// Prints a list from the server in the format that is wanted.
pub fn list<T: Serialize, const N: usize>(
    global: &Global,
    items: Vec<T>,
    headings: [&str; N],
    cells: impl Fn(&T) -> [String; N],
) -> Result<()> {
    if !wants_table(global) {
        return print::json(&items);
    }
    let mut table = Table::new(headings);
    items.iter().for_each(|item| table.row(cells(item)));
    table.print()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn columns_line_up_by_what_the_terminal_shows() {
        let mut table = Table::new(["A", "B"]);
        table.row(["日本".into(), String::new()]);
        table.row(["\n".into(), "x".into()]);
        assert_eq!(table.to_string(), "A     B\n日本  -\n\\n    x\n");
    }
}
