//! The words that run E2B's command lines, and the scripts that fit an image for them.

use mayfly_builder::recipe::Action;

pub const ROOT: &str = "root";
/// Found whatever an image's ENV says.
const TOOLS: &str = "PATH=/usr/sbin:/usr/bin:/sbin:/bin:$PATH";

/// A login shell, which is bash if the image has it. With no workdir, it starts in the user's home.
pub fn login(line: &str, workdir: &str) -> Vec<String> {
    let enter = if workdir.is_empty() { "cd 2>/dev/null; " } else { "" };
    let choose = r#"[ -x /bin/bash ] && exec /bin/bash -lc "$1"; exec /bin/sh -lc "$1""#;
    ["/bin/sh", "-c", &format!("{enter}{choose}"), "sh", line].map(Into::into).into()
}

/// The SDKs' `wait_for_port` runs `ss`, which E2B installs and few images have.
pub fn ready_line(line: &str) -> String {
    let forms = [(r#"[ -n "$(ss -Htuln sport = :"#, r#")" ]"#), ("ss -tuln | grep :", "")];
    let port = forms.iter().find_map(|(before, after)| {
        line.strip_prefix(before)?.strip_suffix(after)?.parse::<u16>().ok()
    });
    // A socket that listens has no port on its other side.
    let listens = |port| format!("grep -qs ':{port:04X} 0*:0000 ' /proc/net/tcp* /proc/net/udp*");
    port.map_or_else(|| line.into(), listens)
}

fn as_root(scripts: &[&str], argument: &str) -> Action {
    let script = format!("{TOOLS}\n{}", scripts.concat());
    let argv = ["/bin/sh", "-ec", &script, "sh", argument].map(Into::into).into();
    Action::RunAs { user: ROOT.into(), argv }
}

pub fn add_account(name: &str) -> Action {
    as_root(&[include_str!("account.sh")], name)
}

pub fn prepare(user: &str) -> Action {
    as_root(&[include_str!("account.sh"), include_str!("prepare.sh")], user)
}

pub fn finish() -> Action {
    as_root(&[include_str!("finish.sh")], "")
}
