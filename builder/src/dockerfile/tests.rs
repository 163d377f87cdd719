use std::fs;

use super::*;
use crate::recipe::{Action, Origin};

/// A line for each stage's base, and one for each step. Every image stands in as `base`.
fn plan(
    text: impl AsRef<[u8]>,
    args: &[(&str, &str)],
    target: Option<&str>,
) -> Result<Vec<String>> {
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("Dockerfile");
    fs::write(&path, text)?;
    fs::write(folder.path().join("a b"), "file")?;
    let args = args.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    let file = Dockerfile::open(&path, folder.path(), args, target)?;
    let Needed { stages, images } = file.needed()?;
    let mut lines = Vec::from_iter(images.keys().map(|image| format!("pull {image}")));
    lines.sort();
    for stage in file
        .lower(&stages, &images.into_keys().map(|image| (image, Base::Builtin)).collect())?
        .stages
    {
        lines.push(match stage.base {
            Base::Stage(index) => format!("from {index}"),
            Base::Scratch => "from scratch".into(),
            _ => "from image".into(),
        });
        lines.extend(stage.steps.into_iter().map(|step| show(step.action)));
    }
    Ok(lines)
}

fn show(action: Action) -> String {
    let pairs = |pairs: Variables| {
        String::from_iter(pairs.iter().map(|(name, value)| format!(" {name}={value};")))
    };
    match action {
        Action::Run { argv, args, script } => {
            format!("run{} {}{}", pairs(args), argv.join("|"), script.unwrap_or_default())
        }
        Action::Copy { from, to, owner, mode } => {
            let from = match from {
                Origin::Stage(stage, patterns) => format!("{stage}:{}", patterns.join(",")),
                Origin::Files(files) => {
                    let mut tar = Vec::new();
                    files.pack(&mut tar).unwrap();
                    let mut shown = String::new();
                    for mut entry in tar::Archive::new(&*tar).entries().unwrap().map(Result::unwrap)
                    {
                        shown += &format!("{}=", entry.path().unwrap().display());
                        entry.read_to_string(&mut shown).unwrap();
                    }
                    shown
                }
            };
            format!("copy {from} {to} {owner} {mode}").trim_end().into()
        }
        Action::Folder { path, owner } => format!("folder {path} {owner}"),
        Action::Workdir(path) => format!("workdir {path}"),
        Action::Env(env) => format!("env{}", pairs(env)),
        Action::Labels(labels) => format!("labels{}", pairs(labels)),
        Action::User(user) => format!("user {user}"),
        Action::RunAs { .. } | Action::SkipCache => unreachable!("no instruction means that"),
        Action::Shell(_) => "shell".into(),
        Action::Cmd(argv) => format!("cmd {}", argv.join("|")),
        Action::Entrypoint(argv) => format!("entrypoint {}", argv.join("|")),
    }
}

#[track_caller]
fn steps(body: &str) -> Vec<String> {
    plan(format!("FROM scratch\n{body}"), &[], None).unwrap().split_off(1)
}

#[test]
fn lines_are_joined_however_the_file_was_saved() {
    let text = "from scratch\n  # note \\\n  run a \\  \n# skipped\n\n  b # kept\nRUN <<E\nc\nE";
    let expected = ["from scratch", "run /bin/sh|-c|a   b # kept", "run /bin/sh|-c|c\n"];
    for text in [
        text.into(),
        format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")),
        format!("# syntax=docker/dockerfile:1\n#Escape = `\n{}", text.replace('\\', "`")),
        format!("# comment\n# escape=`\n{text}"),
    ] {
        assert_eq!(plan(&text, &[], None).unwrap(), expected, "{text}");
    }
    assert!(plan(b"# caf\xe9\nFROM scratch", &[], None).is_ok());
    assert!(
        format!("{:#}", plan(b"FROM scratch\nENV A=caf\xe9", &[], None).unwrap_err())
            .contains("line 2")
    );
}

#[test]
fn only_the_stages_that_the_target_needs_are_built() {
    let text = "ARG V=1\nFROM app:$V AS Build\nFROM unused\nONBUILD RUN x\nFROM build AS base\nFROM base\n\
        COPY --from=0 a /b* c/\nCOPY --link --from=tool:$V /t .";
    assert_eq!(
        plan(text, &[("V", "2")], None).unwrap(),
        [
            "pull docker.io/library/app:2",
            "pull docker.io/library/tool:2",
            "from image",
            "from 0",
            "from image",
            "from 1",
            "copy 0:/a,/b* /c/",
            "copy 2:/t /",
        ]
    );
    assert_eq!(
        plan(text, &[], Some("BUILD")).unwrap(),
        ["pull docker.io/library/app:1", "from image"]
    );
    assert_eq!(plan("FROM base AS base", &[], None).unwrap(), ["pull base", "from image"]);
    assert!(plan(text, &[], Some("none")).unwrap_err().to_string().contains("[build, base]"));
}

#[test]
fn an_arg_is_seen_only_where_it_is_declared() {
    let text = "ARG G=global H=hidden\nFROM scratch AS a\nENV BEFORE=$G\nARG G TARGETARCH NONE B=$G-1 GIVEN=no\n\
        ENV B=env\nARG B=again\nENV SEEN=$B,$H\nFROM a\nRUN x\nFROM scratch\nCOPY --from=1 $G /";
    assert_eq!(
        plan(text, &[("GIVEN", "$yes"), ("UNDECLARED", "1"), ("no_proxy", "p")], None).unwrap()
            [1..],
        [
            "env BEFORE=;",
            "env B=env;",
            "env SEEN=env,;",
            "from 0",
            "run B=again; G=global; GIVEN=$yes; TARGETARCH=amd64; no_proxy=p; /bin/sh|-c|x",
            "from scratch",
            "copy 1:/ /",
        ]
    );
}

#[test]
fn settings_build_on_those_before() {
    assert_eq!(
        steps(
            r#"ENV A=1 B="x $A" C=y\ z
            ENV OLD  two "words" $A
            ENV PATH=/opt:${PATH%%:*}
            LABEL "a.b"='$A'
            WORKDIR /w/
            WORKDIR ../v/$A
            USER ${NONE:-app}:$A
            COPY --chown=$A --chmod=0755 ["a b", "."]
            ADD a?b none* sub/name
            COPY none* /
            EXPOSE 80
            HEALTHCHECK --interval=1s CMD true
            SHELL ["bash", "-ec"]
            RUN --mount=type=cache,target=cache,sharing=locked [ -d $A ]
            RUN ["echo", "$A"]
            CMD serve
            ENTRYPOINT ["init"]"#
        ),
        [
            "env A=1; B=x ; C=y z;",
            "env OLD=two words 1;",
            "env PATH=/opt:/usr/local/sbin;",
            "labels a.b=$A;",
            "workdir /w",
            "workdir /v/1",
            "user app:1",
            "copy 0/a b=file /v/1/ 1 0755",
            "copy 0/a b=file /v/1/sub/name",
            "shell",
            "folder /v/1/cache app:1",
            "run bash|-ec|[ -d $A ]",
            "run echo|$A",
            "cmd bash|-ec|serve",
            "entrypoint init",
        ]
    );
    let text = "FROM scratch AS a\nCMD x\nFROM a\nENTRYPOINT [\"y\"]";
    assert_eq!(plan(text, &[], None).unwrap()[3..], ["entrypoint y", "cmd "]);
}

#[test]
fn heredocs_are_scripts_input_or_files() {
    for (text, expected) in [
        ("RUN <<-E\n\ta \\\n\t# b\n\tE", "run /bin/sh|-c|a \\\n# b\n"),
        (
            "RUN <<E\n#!/usr/bin/env -S a b\nc\nE",
            "run /usr/bin/env|-S a b#!/usr/bin/env -S a b\nc\n",
        ),
        (
            "RUN cat <<A >a && cat << 'B'\n1\nA\nFROM 2\nB",
            "run /bin/sh|-c|cat <<A >a && cat << 'B'\n1\nA\nFROM 2\nB",
        ),
        ("RUN echo '<<A' $((1 << 2)) <<<B", "run /bin/sh|-c|echo '<<A' $((1 << 2)) <<<B"),
        ("ARG V=1\nCOPY <<a <<\"b\" /d/\n'$V' \\$V\na\n$V\nb", "copy 0/a='1' $V\n1/b=$V\n /d/"),
    ] {
        assert_eq!(steps(text), [expected], "{text}");
    }
}

#[test]
fn what_is_unsupported_or_wrong_is_refused_with_its_line() {
    for (line, words) in [
        ("FORM x", "no instruction FORM"),
        ("ONBUILD RUN x", "ONBUILD is not supported"),
        ("RUN --mount=type=secret,id=a x", "type=secret is not supported"),
        ("RUN --mount=target=. x", "type=bind is not supported"),
        ("RUN --network=none x", "--network=none is not supported"),
        ("RUN []", "no program"),
        ("RUN", "needs an argument"),
        ("RUN <<E", "heredoc E"),
        ("ADD https://a.test/x /", "from a URL"),
        ("COPY --parents a /", "--parents is not supported"),
        ("COPY --chmod=u+x a /", "octal"),
        ("COPY missing /", "no missing in the context"),
        ("COPY only", "a source and a destination"),
        ("COPY --from=a x /", "an earlier stage"),
        ("ENV A", "NAME=VALUE"),
        ("ENV A=b c", "NAME=VALUE"),
        ("SHELL bash -c", "JSON array"),
        ("FROM --platform=linux/arm64 x", "linux/arm64 is not supported"),
        ("FROM ./image.tar", "not an image's name"),
        ("FROM $NONE", "is empty"),
        ("FROM x AS A", "already a stage"),
    ] {
        let refusal =
            format!("{:#}", plan(format!("FROM scratch AS a\n\n{line}"), &[], None).unwrap_err());
        assert!(refusal.starts_with("line 3: ") && refusal.contains(words), "{line}: {refusal}");
    }
    let doubling = format!("FROM scratch\nENV A=x\n{}", "ENV A=$A$A\n".repeat(64));
    assert!(format!("{:#}", plan(doubling, &[], None).unwrap_err()).contains("bytes"));
}

#[test]
fn a_mangled_file_is_planned_or_refused_with_a_message() {
    let sample = "# escape=\\\nARG V=${W:-1}\nFROM a:$V AS one\nENV A=\"b $V\" C='d' \\\n  E=${A#b}\n\
        RUN --mount=type=cache,target=/c <<-END\n\techo $A\n\tEND\nWORKDIR ${C:+/x}\nFROM one\n\
        COPY --from=one --chown=1:2 --chmod=755 [\"/a\", \"/b\"]\nUSER u\nCMD [\"sh\"]\n";
    plan(sample, &[], None).unwrap();
    mayfly_fuzz::fuzz(2000, &[sample], |text| match plan(text, &[], None) {
        Ok(lines) => assert!(lines.iter().any(|line| line.starts_with("from "))),
        Err(error) => assert!(!error.to_string().is_empty()),
    });
}
