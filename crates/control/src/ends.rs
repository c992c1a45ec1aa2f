//! How sandboxes have ended.

use aenv_catalog::{Catalog, EndFilter, Page, PageRequest};
use aenv_types::end::Ended;
use aenv_types::{Kind, Refusal, Team};

use crate::records::Records;
use crate::{Result, limits};

/// Finds a sandbox's end. With a `team`, another team's end counts as none.
async fn find(catalog: &Catalog, id: &str, team: Option<&Team>) -> Result<Option<Ended>> {
    let Ok(id) = id.parse() else { return Ok(None) };
    Ok(catalog.ends.get(&id).await?.filter(|ended| team.is_none_or(|team| *team == ended.team)))
}

/// Says why the sandbox is gone, if that is the matter. Without a `team` the caller may know no
/// more than its id, so only the cause is told, and none of the guest's words.
pub(crate) async fn explain(
    refusal: Refusal,
    catalog: &Catalog,
    id: &str,
    team: Option<&Team>,
) -> Refusal {
    if refusal.kind != Kind::NotFound {
        return refusal;
    }
    match find(catalog, id, team).await {
        Ok(Some(ended)) => {
            let message = format!("{}: {}", refusal.message, ended.cause);
            Refusal::new(Kind::Ended(ended.cause, ended.blame()), message)
                .hint(format!("`aenv ends {id}` says when and how"))
        }
        Ok(None) => refusal,
        // A bare "not found" would be taken for the caller's fault.
        Err(unread) => unread,
    }
}

impl Records {
    pub async fn end_of(&self, id: &str) -> Result<Ended> {
        find(&self.catalog, id, Some(self.team())).await?.ok_or_else(|| {
            Refusal::new(Kind::NotFound, format!("no end of the sandbox {id:.40} is on record"))
                .hint("it may still exist, or have ended longer ago than the server's --keep-ends")
        })
    }

    pub async fn ends(&self, filter: &EndFilter, page: &PageRequest) -> Result<Page<Ended>> {
        limits::metadata(&filter.metadata.iter().cloned().collect())?;
        Ok(self.catalog.ends.list(self.team(), filter, page).await?)
    }
}
