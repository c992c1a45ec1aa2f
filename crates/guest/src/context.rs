//! What the last Init said, and so whom a request acts as and what its paths mean.

use std::path::{Component, Path, PathBuf};

use aenv_types::Defaults;
use aenv_types::agent::{Identity, Mirrors, Purpose};
use aenv_types::sandbox::Mount;

use crate::accounts::{Accounts, User};
use crate::links::{self, Act, Place};
use crate::wire::{Code, Fault, Result};

#[derive(Debug, Default)]
pub struct Context {
    /// Where `etc/passwd` and the certificate bundles are: `/`, except under test.
    pub root: PathBuf,
    pub identity: Option<Identity>,
    pub defaults: Defaults,
    /// The extra certificate that is installed, and the variables that lead programs to it.
    pub trust: Option<String>,
    pub trust_env: Vec<(&'static str, String)>,
    /// The mirrors are unknown until an Init has come: the disk may have an earlier boot's.
    pub mirrors: Option<Mirrors>,
    pub mounts: Vec<Mount>,
    /// How many extra drives have been mounted in this boot.
    pub drives: usize,
    pub purpose: Purpose,
}

/// A context, and the user that a request acts as.
pub struct Caller<'a> {
    pub context: &'a Context,
    pub accounts: Accounts,
    pub user: User,
}

impl Context {
    /// What every command gets, whoever runs it. A later pair replaces an earlier one.
    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        let identity = self.identity.iter().flat_map(|Identity { sandbox, template }| {
            [("E2B_SANDBOX_ID", sandbox.as_str()), ("E2B_TEMPLATE_ID", template.as_str())]
        });
        let trust = self.trust_env.iter().map(|(name, value)| (*name, value.as_str()));
        let mirrors =
            self.mirrors.iter().flat_map(|it| crate::agent::mirrors::variables(&self.root, it));
        let defaults =
            self.defaults.env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
        let sandbox = [("E2B_SANDBOX", "true")].into_iter().chain(identity);
        sandbox
            .filter(|_| self.purpose != Purpose::DockerfileSteps)
            .chain(trust)
            .chain(mirrors)
            .chain(defaults)
    }

    pub fn caller(&self, requested: Option<&str>) -> Result<Caller<'_>> {
        let accounts = Accounts::read(&self.root);
        let unknown = |message| Fault::new(Code::Unauthenticated, message);
        let default = || {
            let spec = self.defaults.user.as_deref().filter(|spec| !spec.is_empty()).unwrap_or("0");
            let missing = || unknown(format!("the default user '{spec}' does not exist"));
            accounts.find(spec).ok_or_else(missing)
        };
        let requested = requested.filter(|spec| !spec.is_empty());
        let user = match (requested, requested.and_then(|spec| accounts.find(spec))) {
            (_, Some(user)) => user,
            // Older SDKs name E2B's own default when their caller named nobody.
            (None | Some("user"), _) => default()?,
            (Some(spec), _) => Err(unknown(format!("invalid username: '{spec}' does not exist")))?,
        };
        Ok(Caller { context: self, accounts, user })
    }
}

impl Caller<'_> {
    /// An empty path is the working directory. `~` and relative paths start at the user's home.
    pub fn resolve(&self, path: &str) -> Result<PathBuf> {
        let workdir = self.context.defaults.workdir.as_deref().unwrap_or_default();
        let path = if path.is_empty() { workdir } else { path };
        if path.contains('\0') {
            return Err(Fault::invalid(format!("the path {path:?} contains a NUL")));
        }
        if path.starts_with('/') {
            return Ok(path.into());
        }
        let relative = match path.strip_prefix('~') {
            None => path,
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest,
            Some(_) => {
                let message = format!("cannot expand another user's home in '{path}'");
                return Err(Fault::invalid(message));
            }
        };
        let mut resolved = self.user.home.clone();
        for component in Path::new(relative).components() {
            match component {
                Component::Normal(name) => resolved.push(name),
                Component::ParentDir => drop(resolved.pop()),
                _ => {}
            }
        }
        Ok(resolved)
    }

    pub fn follow(&self, path: &Path, act: Act) -> std::io::Result<Place> {
        links::follow(path, act, &self.accounts)
    }

    /// Makes a directory and its parents. Those that are new belong to the user.
    pub fn make_dirs(&self, dir: &Path) -> Result<()> {
        let missing: Vec<_> = dir.ancestors().take_while(|path| !path.is_dir()).collect();
        for path in missing.into_iter().rev() {
            let (place, User { uid, gid, .. }) = (self.follow(path, Act::Rename), &self.user);
            match place.and_then(|place| std::fs::create_dir(place.name()).map(|()| place)) {
                Ok(place) => std::os::unix::fs::lchown(place.name(), Some(*uid), Some(*gid)),
                // Another request made it meanwhile.
                Err(_) if path.is_dir() => Ok(()),
                Err(error) if error.kind() == std::io::ErrorKind::AlreadyExists => {
                    return Err(Fault::not_a_directory(path));
                }
                Err(error) => Err(error),
            }
            .map_err(|error| Fault::io("make the directory", path, &error))?;
        }
        Ok(())
    }
}
