//! Keeps the manual's reference pages in step with the commands and calls that exist.

use std::collections::BTreeSet;

use clap::{Command, CommandFactory};

/// The code that starts each row of a table.
fn row_heads(page: &str) -> impl Iterator<Item = &str> {
    page.lines().filter_map(|line| line.strip_prefix("| `")?.split('`').next())
}

fn assert_same(real: &BTreeSet<String>, listed: &BTreeSet<String>, page: &str) {
    let missing = Vec::from_iter(real.difference(listed));
    assert!(missing.is_empty(), "{page} has no row for {missing:?}");
    let stale = Vec::from_iter(listed.difference(real));
    assert!(stale.is_empty(), "{page} has rows for {stale:?}, which do not exist");
}

fn gather(command: &Command, path: &str, paths: &mut BTreeSet<String>) {
    if !command.is_subcommand_required_set() {
        paths.insert(path.into());
    }
    for child in command.get_subcommands().filter(|child| !child.is_hide_set()) {
        gather(child, &format!("{path} {}", child.get_name()), paths);
    }
}

#[test]
fn every_command_has_a_row() {
    let mut commands = BTreeSet::new();
    gather(&crate::Cli::command(), "mayfly", &mut commands);
    let heads = row_heads(include_str!("../../docs/cli.md"));
    let listed = heads.filter(|head| head.starts_with("mayfly ")).map(|head| {
        let words = head.split(' ').take_while(|word| word.starts_with(char::is_lowercase));
        Vec::from_iter(words).join(" ")
    });
    assert_same(&commands, &listed.collect(), "docs/cli.md");
}

#[test]
fn every_call_has_a_row() {
    let calls = include_str!("../../proto/contracts/public.proto")
        .lines()
        .filter_map(|line| line.trim().strip_prefix("rpc ")?.split('(').next());
    let listed = row_heads(include_str!("../../docs/api.md"))
        .filter(|head| head.starts_with(char::is_uppercase) && head.contains(char::is_lowercase));
    assert_same(&calls.map(Into::into).collect(), &listed.map(Into::into).collect(), "docs/api.md");
}
