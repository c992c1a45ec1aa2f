//! How opening, reading and changing the catalog fail.

use aenv_types::storage::NO_ROOM_HINT;
use aenv_types::{Kind, Refusable, SandboxId, Team};

#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    #[error("cannot open the catalog {place}")]
    Database { place: String, source: sqlx::Error },
    #[error(
        "the catalog {place} has format {found}, from a newer aenv; this one reads up to {known}"
    )]
    TooNew { place: String, found: u32, known: usize },
    #[error(
        "the catalog {place} was made by a build of aenv whose migration {version} differs from this one's"
    )]
    OtherMigration { place: String, version: usize },
    #[error("cannot read the teams and keys")]
    Roster(#[source] CatalogError),
}

#[derive(Debug, thiserror::Error)]
pub enum CatalogError {
    #[error("the catalog failed")]
    Database(#[from] sqlx::Error),
    /// A change that fails with this error was not made.
    #[error("the database cannot be reached")]
    Unreachable(#[source] sqlx::Error),
    #[error("the catalog's record of {id} is damaged: {reason}")]
    Damaged { id: String, reason: String },
    #[error("sandbox {0} is another node's")]
    Fenced(SandboxId),
    #[error(transparent)]
    OverQuota(#[from] OverQuota),
}

impl Refusable for CatalogError {
    fn kind(&self) -> Kind {
        match self {
            Self::OverQuota(over) => over.kind(),
            Self::Fenced(_) => Kind::Elsewhere,
            Self::Unreachable(_) => Kind::Down,
            _ if self.is_full() => Kind::Full,
            Self::Database(_) | Self::Damaged { .. } => Kind::Fault,
        }
    }

    fn hint(&self) -> Option<String> {
        match self {
            Self::OverQuota(over) => over.hint(),
            _ => self.is_full().then(|| NO_ROOM_HINT.to_owned()),
        }
    }
}

impl CatalogError {
    /// Whether the database's disk had no room for the change.
    pub fn is_full(&self) -> bool {
        const SQLITE_FULL: &str = "13";
        const POSTGRES_FULL: &str = "53100";
        let Self::Database(sqlx::Error::Database(error)) = self else { return false };
        error.code().is_some_and(|code| code == SQLITE_FULL || code == POSTGRES_FULL)
    }

    pub fn is_unreachable(&self) -> bool {
        matches!(self, Self::Unreachable(_))
    }
}

pub(crate) type Result<T, E = CatalogError> = std::result::Result<T, E>;

/// A change was refused because it would take a team past one of its quotas.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.words())]
pub struct OverQuota {
    pub(crate) team: Team,
    pub(crate) what: &'static str,
    pub(crate) most: u32,
    /// The same request passes once some sandboxes have ended.
    pub may_pass: bool,
}

impl Refusable for OverQuota {
    fn kind(&self) -> Kind {
        if self.may_pass { Kind::Full } else { Kind::OverQuota }
    }

    fn hint(&self) -> Option<String> {
        Some("`aenv team show` has the quotas; an admin sets them".into())
    }
}

impl OverQuota {
    pub(crate) fn for_good(team: &Team, what: &'static str, most: u32) -> Self {
        Self { team: team.clone(), what, most, may_pass: false }
    }

    fn words(&self) -> String {
        let Self { team, what, most, may_pass } = self;
        match may_pass {
            // Harbor waits for room only on these words.
            true => {
                format!("team `{team}` has reached its maximum number of concurrent {what}, {most}")
            }
            false => format!("team `{team}` may have {most} {what} at most"),
        }
    }
}
