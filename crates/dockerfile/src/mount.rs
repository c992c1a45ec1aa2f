//! The fields of `RUN --mount`.

use std::collections::BTreeMap;

use aenv_types::build::join;

use crate::{Error, Mount, MountKind, Origin, Result};

/// Each type, with the fields that it takes.
const TYPES: [(&str, &[&str]); 4] = [
    ("bind", &["target", "source", "from", "ro", "rw"]),
    ("cache", &["target", "id", "sharing", "mode", "uid", "gid", "ro", "rw"]),
    ("secret", &["target", "id", "source", "env", "required", "mode", "uid", "gid"]),
    ("tmpfs", &["target", "size"]),
];

#[derive(Clone, Debug)]
pub struct WrittenMount {
    kind: &'static str,
    fields: BTreeMap<String, String>,
}

impl WrittenMount {
    pub fn parse(text: &str) -> Result<Self> {
        let mut fields = BTreeMap::new();
        for field in text.replace(['"', '\''], "").split(',') {
            let (name, value) = field.split_once('=').unwrap_or((field, "true"));
            let name = match name.to_lowercase().as_str() {
                "dst" | "destination" => "target".to_owned(),
                "src" => "source".to_owned(),
                "readonly" => "ro".to_owned(),
                "readwrite" => "rw".to_owned(),
                other => other.to_owned(),
            };
            fields.insert(name, value.to_owned());
        }
        let kind = fields.remove("type").unwrap_or_else(|| "bind".into()).to_lowercase();
        let Some(&(kind, known)) = TYPES.iter().find(|(name, _)| *name == kind) else {
            return Err(Error::new(format!("a mount of type `{kind}` is not supported"))
                .hint("the types are bind, cache, secret and tmpfs"));
        };
        if let Some(name) = fields.keys().find(|name| !known.contains(&name.as_str())) {
            return Err(Error::new(format!("`{name}` is not supported in a {kind} mount"))
                .hint(format!("it takes {}", known.join(", "))));
        }
        let naming: &[_] = if kind == "secret" { &["id", "source", "target"] } else { &["target"] };
        if !naming.iter().any(|name| fields.contains_key(*name)) {
            return Err(Error::new(format!("a {kind} mount needs `{}`", naming[0])));
        }
        Ok(Self { kind, fields })
    }

    pub fn from(&self) -> Option<&str> {
        self.fields.get("from").map(String::as_str)
    }

    pub fn is_cache(&self) -> bool {
        self.kind == "cache"
    }

    pub fn reads_context(&self) -> bool {
        self.kind == "bind" && self.from().is_none()
    }

    pub fn resolve(
        &self,
        workdir: &str,
        expand: impl Fn(&str) -> Result<String>,
        origin: impl Fn(&str) -> Result<Origin>,
    ) -> Result<Mount> {
        let text = |name: &str| self.fields.get(name).map(|value| expand(value)).transpose();
        let wrong = |name: &str, value: &str| {
            Error::new(format!("`{value}` cannot be the `{name}` of a mount"))
        };
        let number = |name, radix, usual| match text(name)? {
            Some(value) => u32::from_str_radix(&value, radix).map_err(|_| wrong(name, &value)),
            None => Ok(usual),
        };
        let switch = |name| match text(name)? {
            Some(value) => value.to_lowercase().parse().map(Some).map_err(|_| wrong(name, &value)),
            None => Ok(None::<bool>),
        };
        let writable = switch("rw")?.or(switch("ro")?.map(|read_only| !read_only));
        let (uid, gid) = (number("uid", 10, 0)?, number("gid", 10, 0)?);
        let mut target = text("target")?.map(|target| join(workdir, &target));
        let kind = match self.kind {
            "bind" => MountKind::Bind {
                from: self.from().map(origin).transpose()?,
                source: text("source")?.unwrap_or_else(|| ".".into()),
            },
            "cache" => MountKind::Cache {
                id: text("id")?.or_else(|| target.clone()).unwrap_or_default(),
                exclusive: match text("sharing")?.as_deref() {
                    None | Some("shared") => false,
                    Some("locked" | "private") => true,
                    Some(other) => return Err(wrong("sharing", other)),
                },
                mode: number("mode", 8, 0o755)?,
                uid,
                gid,
            },
            "secret" => {
                let named = || Some(target.as_ref()?.rsplit('/').next()?.to_owned());
                let id = text("id")?.or(text("source")?).or_else(named).unwrap_or_default();
                let variable = text("env")?;
                if variable.is_none() {
                    target.get_or_insert_with(|| join("/run/secrets", &id));
                }
                let (required, mode) =
                    (switch("required")? == Some(true), number("mode", 8, 0o400)?);
                MountKind::Secret { id, variable, required, mode, uid, gid }
            }
            _ => MountKind::Memory { size: text("size")? },
        };
        if target.as_deref() == Some("/") {
            return Err(wrong("target", "/"));
        }
        let writable = writable.unwrap_or(matches!(self.kind, "cache" | "tmpfs"));
        Ok(Mount { kind, target, writable })
    }
}
