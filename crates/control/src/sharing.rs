//! Templates that every team may start, and that only an admin may change.

use aenv_catalog::{Build, Owner};
use aenv_types::TemplateId;
use aenv_types::access::Need;

use crate::{Control, Kind, Refusal, Result, access};

impl Control {
    pub(crate) fn owner(&self) -> Owner<'_> {
        Owner { team: self.team(), may_change_shared: self.caller.may(Need::Admin) }
    }

    pub(crate) fn check_changeable(&self, build: &Build) -> Result<()> {
        if build.shared && !self.caller.may(Need::Admin) {
            let name = build.name.as_deref().unwrap_or(build.template.as_str());
            let message =
                format!("`{name}` is shared with every team, so only an admin changes it");
            return Err(Refusal::new(Kind::Forbidden, message));
        }
        Ok(())
    }

    /// The template that `text` names, which may have no build yet, if the caller may change it.
    pub(crate) async fn changeable(&self, text: &str) -> Result<Option<TemplateId>> {
        let own = self.attempts(text, true).await?.pop().map(|attempt| attempt.template);
        match self.template(text).await? {
            Some(build) if own.is_none() || build.team == *self.team() => {
                self.check_changeable(&build).map(|()| Some(build.template))
            }
            _ => Ok(own),
        }
    }

    /// Gives any build of the template.
    pub async fn share(&self, text: &str, shared: Option<bool>) -> Result<Build> {
        let Some(build) = self.template(text).await? else {
            return Err(self.unknown_template(text).await);
        };
        let Some(shared) = shared.filter(|&shared| shared != build.shared) else {
            return Ok(build);
        };
        access::require(&self.caller, Need::Admin)?;
        let conflict =
            |why: &str| Refusal::new(Kind::Conflict, why).cannot(format!("share `{text}`"));
        let attempts = self.attempts(build.template.as_str(), false).await?;
        if shared && attempts.iter().any(|attempt| !self.state_of(attempt).is_final()) {
            return Err(conflict("a build of it is under way, and would change it for every team"));
        }
        if !self.catalog.templates.set_shared(&build.template, shared).await? {
            return Err(conflict("another team's template of that name is shared"));
        }
        Ok(Build { shared, ..build })
    }
}
