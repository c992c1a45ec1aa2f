//! The tables, written once for both databases.
//!
//! Columns are `TEXT`, `BIGINT` or `BOOLEAN`. What follows `-- postgres: ` is run there alone.

use super::OpenError;

/// Step `n` takes the schema from version `n` to `n + 1`. A released step is never edited.
pub(super) const MIGRATIONS: &[&str] = &[
    concat!(
        include_str!("../../migrations/1.sql"),
        include_str!("../../migrations/1-builds.sql"),
        include_str!("../../migrations/1-checkpoints.sql"),
        include_str!("../../migrations/1-cluster.sql"),
        include_str!("../../migrations/1-ends.sql"),
        include_str!("../../migrations/1-histories.sql"),
        include_str!("../../migrations/1-storage.sql"),
        include_str!("../../migrations/1-teams.sql"),
    ),
    include_str!("../../migrations/2.sql"),
];

/// The steps that follow version `found`, each with the version that it leaves.
pub(super) fn steps_after(
    found: u32,
    place: &str,
) -> Result<impl Iterator<Item = (u32, &'static str)> + use<>, OpenError> {
    let steps = MIGRATIONS.get(found as usize..);
    let steps = steps.ok_or_else(|| OpenError::TooNew { place: place.to_owned(), found })?;
    Ok((found + 1..).zip(steps.iter().copied()))
}

/// Text is compared byte by byte, as in SQLite, whatever the server's locale.
pub(super) fn for_postgres(step: &str) -> String {
    step.replace("-- postgres: ", "").replace(" TEXT", " TEXT COLLATE \"C\"")
}
