//! A step as a command for a VM, and the keys under which its layer is cached.

use std::io::{self, Write};

use anyhow::Result;
use mayfly_proto::types::{Builtin, Bundle, Capture, Command, ImageConfig};
use prost::Message;

use crate::recipe::{Action, Origin};
use crate::section::{Section, buffered};

pub struct Work<'a> {
    pub command: Command,
    pub origin: Option<&'a Origin>,
    /// Its path and its text.
    script: Option<(String, &'a str)>,
}

impl<'a> Work<'a> {
    /// None for a step that changes no files.
    pub fn of(action: &'a Action, config: &ImageConfig) -> Option<Self> {
        let in_image = |user: &str| Command {
            env: config.env.clone(),
            cwd: crate::recipe::absolute("/", &config.workdir),
            user: user.into(),
            ..Command::default()
        };
        let (command, origin, script) = match action {
            Action::Run { argv, args, script } => {
                // Outside the image, where any user may write, though not over another's file.
                let path = |text| format!("/dev/shm/.script-{:.16}", hash([&*config.user, text]));
                let script = script.as_deref().map(|text| (path(text), text));
                let command = Command {
                    argv: argv
                        .iter()
                        .chain(script.as_ref().map(|(path, _)| path))
                        .cloned()
                        .collect(),
                    env: args.clone().into_iter().chain(config.env.clone()).collect(),
                    ..in_image(&config.user)
                };
                (command, None, script)
            }
            Action::RunAs { user, argv } => {
                (Command { argv: argv.clone(), ..in_image(user) }, None, None)
            }
            Action::Copy { from, to, owner, mode } => {
                (builtin(Builtin::Place, ["COPY", to, owner, mode]), Some(from), None)
            }
            Action::Folder { path, owner } => (make_folder(path, owner), None, None),
            Action::Workdir(path) => (make_folder(path, &config.user), None, None),
            _ => return None,
        };
        Some(Self {
            command: Command { capture: Capture::Changes.into(), ..command },
            origin,
            script,
        })
    }

    /// The archive of files that must be there when it starts.
    pub fn files(&self) -> Result<Option<Vec<u8>>> {
        let Some((path, text)) = &self.script else { return Ok(None) };
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), tar::Header::new_gnu());
        header.set_mode(0o755);
        header.set_size(text.len() as u64);
        tar.append_data(&mut header, &path[1..], text.as_bytes())?;
        Ok(Some(tar.into_inner()?))
    }

    /// Covers all that came before, this step, and `input`.
    pub fn key(&self, history: &str, input: &str) -> String {
        let command = self.command.encode_to_vec();
        let script = self.script.as_ref().map_or("", |(_, text)| text);
        hash([b"step 1", history.as_bytes(), &command, script.as_bytes(), input.as_bytes()])
    }
}

pub fn builtin<'a>(builtin: Builtin, argv: impl IntoIterator<Item = &'a str>) -> Command {
    let argv = argv.into_iter().map(Into::into).collect();
    Command { argv, builtin: builtin.into(), cwd: "/".into(), ..Command::default() }
}

/// Placing nothing into a folder makes it.
pub fn make_folder(path: &str, owner: &str) -> Command {
    builtin(Builtin::Place, ["WORKDIR", &format!("{}/", path.trim_end_matches('/')), owner, ""])
}

pub fn identity(layers: &[Bundle]) -> String {
    hash(layers.iter().map(Message::encode_to_vec))
}

fn hash(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> String {
    let mut hash = blake3::Hasher::new();
    for part in parts {
        hash.update(blake3::hash(part.as_ref()).as_bytes());
    }
    hash.finalize().to_string()
}

/// All that a tar archive says, but for times.
pub fn content(archive: Section) -> Result<String> {
    let mut hash = blake3::Hasher::new();
    for entry in tar::Archive::new(buffered(archive.len(), archive)).entries()? {
        let mut entry = entry?;
        let mut header = entry.header().clone();
        header.set_mtime(0);
        header.set_cksum();
        hash.update(header.as_bytes());
        write!(hash, "{:?}{:?}{};", entry.path()?, entry.link_name()?, entry.size())?;
        for record in entry.pax_extensions()?.into_iter().flatten() {
            let record = record?;
            if !matches!(record.key(), Ok("mtime" | "atime" | "ctime")) {
                write!(hash, "{:?}{:?}", record.key_bytes(), record.value_bytes())?;
            }
        }
        io::copy(&mut buffered(entry.size(), entry), &mut hash)?;
    }
    Ok(hash.finalize().to_string())
}
