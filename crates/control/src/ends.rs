//! How sandboxes have ended.

use aenv_catalog::{Catalog, EndFilter, Page, PageRequest};
use aenv_types::Team;
use aenv_types::end::Ended;

use crate::{Kind, Records, Refusal, Result, limits};

/// Another team's is as good as none.
async fn find(catalog: &Catalog, id: &str, team: Option<&Team>) -> Result<Option<Ended>> {
    let Ok(id) = id.parse() else { return Ok(None) };
    Ok(catalog.end_of(&id).await?.filter(|ended| team.is_none_or(|team| *team == ended.team)))
}

impl Refusal {
    /// Says why the sandbox is gone, if that is the matter. Without a `team` the caller may know no
    /// more than its id, so only the cause is told, and none of the guest's words.
    pub async fn with_end(self, catalog: &Catalog, id: &str, team: Option<&Team>) -> Self {
        if self.kind != Kind::NotFound {
            return self;
        }
        let Ok(Some(Ended { cause, .. })) = find(catalog, id, team).await else { return self };
        Self::new(Kind::Ended(cause), format!("{}: {cause}", self.message))
            .hint(format!("`aenv ends {id}` says when and how"))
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
        Ok(self.catalog.ends(self.team(), filter, page).await?)
    }
}
