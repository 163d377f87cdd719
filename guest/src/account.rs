//! Users and groups, from the image's own tables. The agent is static, so it can't ask NSS.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use mayfly_proto::types::Profile;
use rustix::fs::OFlags;

use crate::root;

const STRICT_ID: u32 = 1000;
const STRICT_NAME: &str = "user";
const STRICT_HOME: &str = "/home/user";
/// The kernel's limit.
const MAX_GROUPS: usize = 65_536;

#[derive(Clone, Debug, PartialEq)]
pub struct Account {
    pub uid: u32,
    pub gid: u32,
    /// The supplementary ones.
    pub groups: Vec<u32>,
    pub name: String,
    pub home: String,
}

impl Account {
    /// Where a path leads from the home, for which `~` also stands. No link is followed.
    pub fn locate(&self, path: &str) -> PathBuf {
        let (path, mut place) = (Path::new(path), PathBuf::from(&self.home));
        for step in path.strip_prefix("~").unwrap_or(path).components() {
            match step {
                Component::ParentDir => drop(place.pop()),
                Component::CurDir => {}
                step => place.push(step),
            }
        }
        place
    }
}

/// Looks up `USER` or `USER:GROUP`, by name or number. As in Docker, a number needs no entry, and
/// then has group 0.
pub fn resolve(spec: &str) -> Result<Account> {
    Tables::read()?.resolve(spec)
}

/// Who runs a command that has `asked` for a user, or for none.
pub fn choose(profile: Profile, asked: &str, image_user: &str) -> Result<Account> {
    match profile {
        Profile::Root => resolve(if asked.is_empty() { image_user } else { asked }),
        Profile::Strict => Tables::read()?.confined(asked, image_user),
    }
}

pub struct Tables {
    passwd: String,
    group: String,
}

impl Tables {
    pub fn read() -> Result<Self> {
        let read = |path| match root::open_plain(path, OFlags::RDONLY) {
            Ok(file) => root::read_table(&file).with_context(|| format!("can't read {path}")),
            Err(_) => Ok(Vec::new()),
        };
        let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
        Ok(Self { passwd: text(read("/etc/passwd")?), group: text(read("/etc/group")?) })
    }

    fn users(&self) -> impl Iterator<Item = Account> {
        self.passwd.lines().filter_map(|line| {
            let mut fields = line.trim().split(':');
            let name = fields.next().filter(|name| !name.starts_with('#'))?.into();
            let (uid, gid) = (id(fields.nth(1)?)?, id(fields.next()?)?);
            let home = fields.nth(1).filter(|home| home.starts_with('/')).unwrap_or("/").into();
            Some(Account { uid, gid, groups: Vec::new(), name, home })
        })
    }

    /// Each with its name, number and members.
    fn groups(&self) -> impl Iterator<Item = (&str, u32, &str)> {
        self.group.lines().filter_map(|line| {
            let mut fields = line.trim().split(':');
            let name = fields.next().filter(|name| !name.starts_with('#'))?;
            Some((name, id(fields.nth(1)?)?, fields.next().unwrap_or("")))
        })
    }

    /// The number itself, if it has no name.
    pub fn user_name(&self, uid: u32) -> String {
        self.users().find(|user| user.uid == uid).map_or_else(|| uid.to_string(), |user| user.name)
    }

    pub fn group_name(&self, gid: u32) -> String {
        let listed = self.groups().find(|&(_, number, _)| number == gid);
        listed.map_or_else(|| gid.to_string(), |(name, ..)| name.into())
    }

    fn resolve(&self, spec: &str) -> Result<Account> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let number = if user.is_empty() { Some(0) } else { id(user) };
        let listed = self.users().find(|it| number.map_or(it.name == user, |uid| it.uid == uid));
        let unlisted = || {
            let uid = number.or((user == "root").then_some(0))?;
            let (name, home) = if uid == 0 { ("root", "/root") } else { (user, "/") };
            Some(Account { uid, gid: 0, groups: Vec::new(), name: name.into(), home: home.into() })
        };
        let mut account = listed
            .or_else(unlisted)
            .with_context(|| format!("there is no user {user:.100?} in /etc/passwd"))?;
        if group.is_empty() {
            let joined = self
                .groups()
                .filter(|(.., members)| members.split(',').any(|member| member == account.name));
            account.groups = joined.map(|(_, gid, _)| gid).take(MAX_GROUPS).collect();
        } else {
            account.gid = id(group)
                .or_else(|| Some(self.groups().find(|(name, ..)| *name == group)?.1))
                .or((group == "root").then_some(0))
                .with_context(|| format!("there is no group {group:.100?} in /etc/group"))?;
        }
        Ok(account)
    }

    /// An account with no id 0 in it.
    fn confined(&self, asked: &str, image_user: &str) -> Result<Account> {
        let mut account = self.resolve(if asked.is_empty() { image_user } else { asked })?;
        let names_a_group = asked.split_once(':').is_some_and(|(_, group)| !group.is_empty());
        ensure!(
            asked.is_empty() || account.uid != 0 && !(names_a_group && account.gid == 0),
            "the strict profile runs nothing as root or in root's group; use --profile root"
        );
        if account.uid == 0 {
            account = self.resolve(&STRICT_ID.to_string())?;
        }
        if account.gid == 0 {
            account.gid = account.uid;
        }
        account.groups.retain(|&gid| gid != 0);
        if id(&account.name) == Some(STRICT_ID) {
            account.name = STRICT_NAME.into();
        }
        if Path::new(&account.home).parent().is_none() || account.home == "/nonexistent" {
            account.home = STRICT_HOME.into();
        }
        Ok(account)
    }
}

/// To the kernel, the highest number means "leave it as it is".
fn id(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tables() -> Tables {
        let passwd = "#old:x:5:5::/old:\nbroken\nroot:x:0:0:root:/root:/bin/sh\ntoor:x:0:7::/:\n\
            app:x:7:8:App:/srv/app:/bin/sh\nstuck:x:4294967295:1::/:\nshift:x:9:0::/nonexistent:";
        let group = "root:x:0:app\nstaff:x:50:other,app\napps:x:51:apple\nbare:x:52";
        Tables { passwd: passwd.into(), group: group.into() }
    }

    fn empty() -> Tables {
        Tables { passwd: String::new(), group: String::new() }
    }

    fn show(account: Result<Account>) -> String {
        account.map_or_else(
            |error| error.to_string(),
            |it| format!("{}:{} {:?} {} {}", it.uid, it.gid, it.groups, it.name, it.home),
        )
    }

    #[test]
    fn names_and_numbers_resolve_as_in_docker() {
        for (spec, expected) in [
            ("", "0:0 [] root /root"),
            ("app", "7:8 [0, 50] app /srv/app"),
            ("7", "7:8 [0, 50] app /srv/app"),
            ("app:bare", "7:52 [] app /srv/app"),
            ("5", "5:0 [] 5 /"),
            ("12:34", "12:34 [] 12 /"),
            ("stuck", "there is no user \"stuck\" in /etc/passwd"),
            ("app:4294967295", "there is no group \"4294967295\" in /etc/group"),
        ] {
            assert_eq!(show(tables().resolve(spec)), expected);
        }
        assert_eq!(show(empty().resolve("root:root")), "0:0 [] root /root");
    }

    #[test]
    fn paths_lead_from_the_home() {
        let app = tables().resolve("app").unwrap();
        for (path, place) in [
            ("", "/srv/app"),
            ("~", "/srv/app"),
            ("~/a/", "/srv/app/a"),
            ("./a/../~b", "/srv/app/~b"),
            ("../../../etc", "/etc"),
            ("/tmp//a/.", "/tmp/a"),
        ] {
            assert_eq!(app.locate(path).as_os_str(), place);
        }
    }

    #[test]
    fn strict_never_has_an_id_of_zero() {
        for image_user in ["", "root", "toor", "0:50"] {
            assert_eq!(show(tables().confined("", image_user)), "1000:1000 [] user /home/user");
        }
        assert_eq!(show(tables().confined("", "app")), "7:8 [50] app /srv/app");
        assert_eq!(show(tables().confined("shift", "app")), "9:9 [] shift /home/user");
        assert_eq!(show(empty().confined("", "1001:0")), "1001:1001 [] 1001 /home/user");
        for asked in ["root", "0", "toor", "app:0", "app:root", ":50"] {
            assert!(show(tables().confined(asked, "app")).contains("--profile root"), "{asked}");
        }
    }
}
