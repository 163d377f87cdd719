use std::fs;

use clap::CommandFactory;

use super::*;
use crate::Cli;

fn daemon(role: &str) -> Command {
    Cli::command().find_subcommand(role).unwrap().clone()
}

/// The merged words, or the error, with `HERE` for the file's folder.
fn merged(role: &str, file: &str, variables: &[(&str, &str)], flags: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("f.toml");
    fs::write(&path, file).unwrap();
    let mut words = vec!["--config".into(), path.into_os_string()];
    words.extend(flags.split_whitespace().map(Into::into));
    let variables = variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let outcome = match merge(&daemon(role), &words, &variables) {
        Ok(settings) => {
            let rest = settings.unwrap().into_iter().filter(|(key, _)| key != CONFIG);
            let words = rest.flat_map(|(_, setting)| setting.words());
            Vec::from_iter(words.map(|word| word.into_string().unwrap())).join(" ")
        }
        Err(error) => format!("{error:#}"),
    };
    outcome.replace(folder.path().to_str().unwrap(), "HERE")
}

#[test]
fn flags_override_variables_which_override_the_file() {
    let variables = [
        ("MAYFLY_WORKER_POOL", "2"),
        ("MAYFLY_WORKER_CPUS", "2"),
        ("MAYFLY_WORKER_MEMORY", ""),
        ("MAYFLY_JOIN_TOKEN", "new"),
    ];
    let file = "pool = 1\ncpus = 1\nmemory = '1G'\njoin = 'old'\ncpu-overcommit = 1.5";
    assert_eq!(
        merged("worker", file, &variables, "--pool 3"),
        "--cpu-overcommit=1.5 --cpus=2 --join=new --memory=1G --pool=3"
    );
}

#[test]
fn a_list_is_replaced_whole_and_a_switch_can_be_turned_off() {
    let file = "label = ['a', 'b']\nemulate = true\ntrust-apt = false";
    assert_eq!(merged("worker", file, &[], ""), "--emulate --label=a --label=b");
    let variables = [("MAYFLY_WORKER_LABEL", "zone=c, d"), ("MAYFLY_WORKER_EMULATE", "0")];
    assert_eq!(merged("worker", file, &variables, ""), "--label=zone=c --label=d");
    assert_eq!(merged("worker", file, &[], "--label e --emulate=false"), "--label=e");
    assert_eq!(merged("worker", "label = 'a'\npool = 1_0", &[], ""), "--label=a --pool=10");
}

#[test]
fn a_choice_may_be_in_any_case() {
    assert_eq!(merged("worker", "log-format = 'JSON'", &[], ""), "--log-format=json");
}

#[test]
fn only_a_path_in_the_file_starts_from_its_folder() {
    let file = "dir = 'data'\ntls-cert = '/c'\nname = 'data'";
    assert_eq!(
        merged("scheduler", file, &[], "--tls-key k"),
        "--dir=HERE/data --name=data --tls-cert=/c --tls-key=k"
    );
}

#[test]
fn the_variables_of_clients_and_of_the_other_daemon_set_nothing() {
    let names = ["MAYFLY_REGION", "MAYFLY_URL", "MAYFLY_DIR", "MAYFLY_WORKER_DIR"];
    assert_eq!(merged("scheduler", "", &names.map(|name| (name, "eu")), ""), "");
}

#[test]
fn each_mistake_is_named_with_its_line() {
    for (line, expected) in [
        ("worker_grace = '5s'", "no key `worker_grace`; the nearest is `worker-grace`"),
        ("lisen = '127.0.0.1:1'", "the nearest is `listen`"),
        ("cert = 'c'", "the nearest is `tls-cert`"),
        ("check = true", "no key `check`"),
        ("worker-grace = 30", "\"30\" is wrong for `worker-grace` (DURATION): 30 needs a unit"),
        ("listen = ['a', 'b']", "`listen` takes no array"),
        ("name = true", "`name` takes no boolean"),
        ("dir = '~/data'", "only a shell expands"),
        ("dir = ''", "not empty"),
        ("[scheduler]\nname = 'a'", "is a table"),
        ("domain = example.com", "not TOML"),
        ("name\u{a0}= 'a'", "the character U+00A0"),
        ("log-format = 'xml'", "write one of text, json"),
    ] {
        let said = merged("scheduler", &format!("# é\r\n\r\n{line}"), &[], "--worker-grace 9s");
        assert!(said.starts_with("HERE/f.toml, line 3: ") && said.contains(expected), "{said}");
    }
    assert_eq!(
        merged("worker", "pool = 1\npool = 2", &[], ""),
        "HERE/f.toml, line 2: `pool` is set twice"
    );
    assert_eq!(merged("worker", "b = 1\na = 1", &[], "").lines().count(), 2);
    assert_eq!(
        merged("worker", "", &[("MAYFLY_WORKER_EMULATE", "maybe")], ""),
        "can't use MAYFLY_WORKER_EMULATE: \"maybe\" is wrong for `emulate`: write true or false"
    );
}

#[test]
fn a_line_that_does_not_parse_is_not_quoted() {
    let said = merged("worker", "join = mfjoin_hush", &[], "");
    assert!(said.contains("line 1") && !said.contains("hush"), "{said}");
}

#[test]
fn the_manual_lists_every_key() {
    let manual = include_str!("../../../docs/configuration.md");
    let daemons = DAEMONS.map(daemon);
    let keys = daemons.iter().flat_map(Command::get_arguments).filter(|arg| is_settable(arg));
    let missing = keys.map(key_of).filter(|key| !manual.contains(&format!("`{key}`")));
    assert_eq!(Vec::from_iter(missing), [CONFIG; 0]);
}
