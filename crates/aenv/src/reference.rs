//! Keeps the reference in `docs/reference/cli.md` the same as the commands.

use std::fs;

use clap::{Arg, Command};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/cli.md");
const MARK: &str = "<!-- Generated from here on: UPDATE_DOCS=1 cargo test -p aenv reference -->\n";

fn row(arg: &Arg) -> String {
    let value = arg.get_value_names().map(|names| names[0].to_string()).unwrap_or_default();
    let mut words: Vec<_> = arg.get_short().map(|short| format!("-{short},")).into_iter().collect();
    words.extend(arg.get_long().map(|long| format!("--{long}")));
    let mut help = arg.get_help().map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        words.push(value);
        let choices: Vec<_> =
            arg.get_possible_values().iter().map(|v| v.get_name().to_owned()).collect();
        if !choices.is_empty() {
            help += &format!(" [one of: {}]", choices.join(", "));
        }
        for default in arg.get_default_values() {
            help += &format!(" [default: `{}`]", default.display());
        }
    }
    help.extend(arg.get_env().map(|name| format!(" [env: `{}`]", name.display())));
    format!("| `{}` | {} |\n", words.join(" "), help.trim().replace('|', r"\|"))
}

fn describe(command: &mut Command, is_root: bool, page: &mut String) {
    if is_root || !command.has_subcommands() {
        let usage = command.render_usage().to_string();
        let name = command.get_bin_name().unwrap_or(command.get_name());
        let about = command.get_about().map(ToString::to_string).unwrap_or_default();
        *page += &format!("\n### {name}\n\n{}.", about.trim_end_matches('.'));
        page.extend(command.get_visible_aliases().map(|alias| format!(" Alias: `{alias}`.")));
        *page += &format!("\n\n    {}\n", usage.trim_start_matches("Usage: "));
        let args = command.get_arguments().filter(|arg| {
            arg.is_global_set() == is_root && !arg.is_hide_set() && arg.get_id() != "help"
        });
        let rows: String = args.map(row).collect();
        if !rows.is_empty() {
            *page += &format!("\n| Argument | Meaning |\n|---|---|\n{rows}");
        }
    }
    let shown = |command: &&mut Command| !command.is_hide_set() && command.get_name() != "help";
    command.get_subcommands_mut().filter(shown).for_each(|command| describe(command, false, page));
}

#[test]
fn the_reference_lists_the_commands_as_they_are() {
    let page = fs::read_to_string(PAGE).unwrap();
    let mut fresh = format!("{}{MARK}", page.split_once(MARK).expect("the page has the mark").0);
    let mut cli = crate::command();
    cli.build();
    describe(&mut cli, true, &mut fresh);
    if std::env::var_os("UPDATE_DOCS").is_some_and(|value| value == "1") {
        fs::write(PAGE, &fresh).unwrap();
    }
    let is_fresh = fs::read_to_string(PAGE).unwrap() == fresh;
    assert!(is_fresh, "docs/reference/cli.md is stale: run this test with UPDATE_DOCS=1");
}
