//! Templates that are deleted when nobody starts them.

use aenv_types::storage::Expiry;
use aenv_types::{TemplateId, Time, now};

use super::Templates;
use crate::database::{Result, parse, sql};

impl Templates {
    /// Sets when a template expires. Setting it counts as a use of the template.
    pub async fn set_expiry(&self, template: &TemplateId, expiry: Expiry) -> Result<()> {
        let set = sql(
            "INSERT INTO expiries (template, seconds, set_at) SELECT id, $2, $3 FROM templates WHERE id = $1 FOR KEY SHARE
             ON CONFLICT (template) DO UPDATE SET seconds = $2, set_at = $3",
        );
        let set = set.bind(template);
        let query = match expiry {
            Expiry::Default => sql("DELETE FROM expiries WHERE template = $1").bind(template),
            Expiry::Never => set.bind(None::<u32>).bind(now()),
            Expiry::AfterSeconds(seconds) => set.bind(seconds).bind(now()),
        };
        query.execute(self.db.writer()).await
    }

    /// Templates, with their names, that have no running sandbox and have been neither started nor
    /// built for as long as they may be. `usual` is for those of images that have no setting.
    pub async fn expired(
        &self,
        usual: Option<u32>,
        now: Time,
    ) -> Result<Vec<(TemplateId, Option<String>)>> {
        let query = sql(
            "WITH limits (id, seconds, set_at) AS (
                 SELECT template, seconds, set_at FROM expiries UNION ALL
                 SELECT id, $1, 0 FROM templates WHERE $1 IS NOT NULL AND kind = 'image'
                 AND id NOT IN (SELECT template FROM expiries))
             SELECT t.id, t.name FROM limits l CROSS JOIN templates t
             WHERE t.id = l.id AND $2 - l.seconds * 1000000 >= GREATEST(l.set_at,
                 (SELECT COALESCE(MAX(last_at), 0) FROM spawns WHERE template = t.id),
                 (SELECT COALESCE(MAX(created_at), $2 + 1) FROM builds WHERE template = t.id))
             AND t.id NOT IN (SELECT template FROM sandboxes WHERE state IN ('starting', 'running', 'asleep'))",
        );
        let rows: Vec<(String, Option<String>)> =
            query.bind(usual).bind(now).rows(self.db.reader()).await?;
        rows.into_iter().map(|(id, name)| Ok((parse(&id)?, name))).collect()
    }
}
