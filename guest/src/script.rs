//! Shell scripts that are too long to be an argument.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, IntoRawFd};

use rustix::fs::MemfdFlags;

/// The kernel's limit, with the closing NUL.
const MAX_ARGUMENT_BYTES: usize = 128 << 10;
const SHELLS: [&str; 6] = ["ash", "bash", "dash", "ksh", "sh", "zsh"];

/// Moves such a script into a file in memory, which the shell inherits and is told to read.
pub fn set_aside(argv: &mut [String]) -> io::Result<()> {
    let Some(place) = long_script_in(argv) else { return Ok(()) };
    let mut file = File::from(rustix::fs::memfd_create("script", MemfdFlags::empty())?);
    let fd = file.as_raw_fd();
    // On the script's first line, so that its lines keep their numbers.
    write!(file, "exec {fd}<&-; {}", argv[place])?;
    argv[place] = format!(". /dev/fd/{}", file.into_raw_fd());
    Ok(())
}

fn long_script_in(argv: &[String]) -> Option<usize> {
    let place = argv.iter().position(|word| word.len() >= MAX_ARGUMENT_BYTES)?;
    let [program, .., option] = &argv[..place] else { return None };
    let is_shell = program.rsplit('/').next().is_some_and(|name| SHELLS.contains(&name));
    let letters = option.strip_prefix('-').filter(|letters| !letters.starts_with('-'))?;
    (is_shell && letters.contains('c')).then_some(place)
}

#[cfg(test)]
mod tests {
    use super::*;

    // It starts no shell: a child would briefly hold the files that other tests watch and remove.
    #[test]
    fn a_long_script_is_read_from_a_file_that_it_closes_and_keeps_its_arguments() {
        let script = "x".repeat(1 << 20);
        let mut argv = ["/bin/bash", "-ec", &script, "name", "first"].map(String::from);
        set_aside(&mut argv).unwrap();
        let fd = argv[2].strip_prefix(". /dev/fd/").unwrap();
        let kept = std::fs::read_to_string(format!("/dev/fd/{fd}")).unwrap();
        assert!(kept == format!("exec {fd}<&-; {script}"));
        assert_eq!(argv[3..], ["name", "first"]);
    }

    #[test]
    fn only_the_script_of_a_shell_is_moved() {
        let long = "x".repeat(MAX_ARGUMENT_BYTES);
        let place =
            |words: &[&str]| long_script_in(&Vec::from_iter(words.iter().map(|&it| it.into())));
        assert_eq!(place(&["sh", "-l", "-c", &long]), Some(3));
        assert_eq!(place(&["sh", "-c", &long[1..]]), None);
        assert_eq!(place(&["python3", "-c", &long]), None);
        assert_eq!(place(&["bash", "--norc", &long]), None);
    }
}
