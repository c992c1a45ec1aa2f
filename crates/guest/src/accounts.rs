//! Users and groups, from the image's own files: a static binary has no NSS.

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct User {
    /// The name is absent for a uid that `/etc/passwd` does not list.
    pub name: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: PathBuf,
}

/// The text of `/etc/passwd` and `/etc/group`. Commands change them, so it is never kept.
pub struct Accounts {
    passwd: String,
    group: String,
}

/// A line of either file: the name, the number, and the fields after them.
type Line<'a> = (&'a str, u32, std::str::Split<'a, char>);

fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    text.lines().filter(|line| !line.starts_with('#')).filter_map(|line| {
        let mut fields = line.split(':');
        Some((fields.next()?, number(fields.nth(1)?)?, fields))
    })
}

/// To the kernel the highest id means "leave it as it is", which here would mean root.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

impl Accounts {
    pub fn read(root: impl AsRef<Path>) -> Self {
        let read = |path| {
            String::from_utf8(fs::read(root.as_ref().join(path)).unwrap_or_default())
                .unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
        };
        Self { passwd: read("etc/passwd"), group: read("etc/group") }
    }

    /// Reads `USER[:GROUP]` as Docker does. Each is a name or a number, and only names must exist.
    pub fn find(&self, spec: &str) -> Option<User> {
        let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
        let mut user = self.user(user)?;
        if !group.is_empty() {
            user.gid = number(group).or_else(|| self.group(group))?;
        }
        user.groups.push(user.gid);
        if let (Some(name), "") = (&user.name, group) {
            for (_, gid, mut rest) in lines(&self.group) {
                let member = rest.next().is_some_and(|list| list.split(',').any(|m| m == name));
                if member && !user.groups.contains(&gid) {
                    user.groups.push(gid);
                }
            }
        }
        Some(user)
    }

    fn user(&self, user: &str) -> Option<User> {
        let wanted = number(user);
        let listed = lines(&self.passwd).find(|line| line.0 == user || Some(line.1) == wanted);
        let Some((name, uid, mut rest)) = listed else {
            let uid = wanted.or((user == "root").then_some(0))?;
            return Some(User { name: None, uid, gid: 0, groups: Vec::new(), home: "/".into() });
        };
        let gid = number(rest.next()?)?;
        let home = rest.nth(1).filter(|home| home.starts_with('/')).unwrap_or("/").into();
        Some(User { name: Some(name.to_owned()), uid, gid, groups: Vec::new(), home })
    }

    /// Reads `--chown` as Docker does: a number alone is the group's too.
    pub fn owner(&self, spec: &str) -> Option<(u32, u32)> {
        number(spec).map(|id| (id, id)).or_else(|| self.find(spec).map(|user| (user.uid, user.gid)))
    }

    pub fn group(&self, name: &str) -> Option<u32> {
        lines(&self.group).find(|line| line.0 == name).map(|line| line.1)
    }

    /// The first of `ids` that no user and no group has.
    pub fn free_id(&self, mut ids: impl Iterator<Item = u32>) -> Option<u32> {
        ids.find(|id| lines(&self.passwd).chain(lines(&self.group)).all(|line| line.1 != *id))
    }

    pub fn user_name(&self, uid: u32) -> String {
        name_in(&self.passwd, uid)
    }

    pub fn group_name(&self, gid: u32) -> String {
        name_in(&self.group, gid)
    }
}

fn name_in(text: &str, id: u32) -> String {
    lines(text).find(|line| line.1 == id).map_or_else(|| id.to_string(), |line| line.0.to_owned())
}
