//! The archive that a guest boots from: the agent, and the modules that reach its disks.

use std::fs::{self, File};
use std::io::Cursor;

use anyhow::Result;
use cpio::NewcBuilder;

use crate::folder::Folder;

pub fn write(to: &File, agent: &[u8], modules: &Folder) -> Result<()> {
    let entry = |name: &str, kind: u32, contents: Vec<u8>| {
        (NewcBuilder::new(name).mode(kind | 0o755), Cursor::new(contents))
    };
    let mut entries = vec![
        entry("init", libc::S_IFREG, agent.into()),
        entry("modules", libc::S_IFDIR, Vec::new()),
    ];
    for name in modules.names()? {
        let contents = fs::read(modules.join(&name))?;
        entries.push(entry(&format!("modules/{name}"), libc::S_IFREG, contents));
    }
    cpio::write_cpio(entries.into_iter(), to)?;
    Ok(())
}
