//! Files in and out, as tar archives on a launcher's stdin and stdout.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::path::Path;

use anyhow::Result;
use mayfly_proto::TASK_DIR;
use mayfly_proto::flow::MAX_CHUNK;
use tar::{Archive, Builder, Header};

pub fn unpack() -> Result<()> {
    Ok(Archive::new(io::stdin().lock()).unpack("/")?)
}

/// Prints on stderr the index of each output that it could not read whole.
pub fn pack(outputs: &[String]) -> Result<()> {
    // Not `Stdout`, which would flush at every newline.
    let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut archive = Builder::new(BufWriter::with_capacity(MAX_CHUNK, stdout));
    for (index, output) in outputs.iter().enumerate() {
        let path = Path::new(TASK_DIR).join(output);
        let name = index.to_string();
        // A link that is asked for by name is followed. Links inside a folder are kept as links.
        let added =
            fs::metadata(&path).and_then(|meta| add(&mut archive, &path, name.as_ref(), &meta));
        if added.is_err() {
            eprintln!("{index}");
        }
    }
    Ok(archive.into_inner()?.flush()?)
}

/// Reads what `pack` printed.
pub fn missing_outputs(stderr: &str) -> Vec<u32> {
    stderr.lines().filter_map(|line| line.parse().ok()).collect()
}

fn add(
    archive: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    meta: &Metadata,
) -> io::Result<()> {
    let mut header = Header::new_gnu();
    header.set_metadata(meta);
    if meta.is_file() {
        // A background process may still be writing, and the size is already in the header.
        let contents = File::open(path)?.chain(io::repeat(0)).take(meta.len());
        archive.append_data(&mut header, name, contents)
    } else if meta.is_symlink() {
        archive.append_link(&mut header, name, fs::read_link(path)?)
    } else if meta.is_dir() {
        archive.append_data(&mut header, name, io::empty())?;
        // One unreadable file must not cost the user the rest of the folder.
        let mut outcome = Ok(());
        for entry in fs::read_dir(path)? {
            let added = entry.and_then(|entry| {
                add(archive, &entry.path(), &name.join(entry.file_name()), &entry.metadata()?)
            });
            outcome = outcome.and(added);
        }
        outcome
    } else {
        // Sockets, pipes and devices have no contents to bring back.
        Ok(())
    }
}
